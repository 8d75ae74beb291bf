"""Wrappers of what configures and builds a model in vLLM."""

from typing import TYPE_CHECKING

from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.patches.call import Call
from trl_gqa_adapter.storage import exported

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

# These fill a model without calling its `load_weights`, through which the prompts arrive.
FORMATS_WITHOUT_PROMPTS = (
    "dummy",
    "ipc_cache",
    "modelexpress",
    "runai_streamer_sharded",
    "sharded_state",
    "tensorizer",
)


def check_config(call: Call, config: "VllmConfig") -> None:
    load_format = config.load_config.load_format
    if load_format in FORMATS_WITHOUT_PROMPTS and exported.block_of(getattr(config.model_config, "hf_config", None)):
        raise AdapterError(
            f"vLLM's load format {load_format!r} cannot bring this model's adaption prompts. Leave load_format at auto."
        )
    call()


def initialize_model(call: Call, vllm_config: "VllmConfig", *, model_config: "ModelConfig | None" = None) -> object:
    config = (model_config or vllm_config.model_config).hf_config  # a draft model has its own
    model = call()
    if (block := exported.block_of(config)) is not None:
        from trl_gqa_adapter.patches.vllm.attention import expect_prompts  # this needs vLLM's attention

        expect_prompts(model, config, block, vllm_config.parallel_config.pipeline_parallel_size > 1)
    return model
