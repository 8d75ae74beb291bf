"""Wrappers of what configures and builds a model in vLLM."""

from collections.abc import Callable
from typing import Any

from trl_gqa_adapter.compat import named_arguments
from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.storage import exported

# These fill a model without calling its `load_weights`, through which the prompts arrive.
FORMATS_WITHOUT_PROMPTS = (
    "dummy",
    "ipc_cache",
    "modelexpress",
    "runai_streamer_sharded",
    "sharded_state",
    "tensorizer",
)


def check_config(original: Callable[..., None], config: Any) -> None:
    load_format = config.load_config.load_format
    if load_format in FORMATS_WITHOUT_PROMPTS and exported.block_of(getattr(config.model_config, "hf_config", None)):
        raise AdapterError(
            f"vLLM's load format {load_format!r} cannot bring this model's adaption prompts. Leave load_format at auto."
        )
    original(config)


def initialize_model(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    named = named_arguments(["vllm_config"], args, kwargs)
    config = (named.get("model_config") or named["vllm_config"].model_config).hf_config  # a draft model has its own
    model = original(*args, **kwargs)
    if (block := exported.block_of(config)) is not None:
        from trl_gqa_adapter.integrations.vllm_attention import expect_prompts  # this needs vLLM's attention

        expect_prompts(model, config, block, named["vllm_config"].parallel_config.pipeline_parallel_size > 1)
    return model
