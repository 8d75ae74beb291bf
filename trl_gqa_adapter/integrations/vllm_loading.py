"""The wrapper of the function that builds a model in vLLM."""

from collections.abc import Callable
from typing import Any

from trl_gqa_adapter.compat import named_arguments
from trl_gqa_adapter.storage import exported


def initialize_model(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    named = named_arguments(["vllm_config"], args, kwargs)
    config = (named.get("model_config") or named["vllm_config"].model_config).hf_config  # a draft model has its own
    model = original(*args, **kwargs)
    if (block := exported.block_of(config)) is not None:
        from trl_gqa_adapter.integrations.vllm_attention import expect_prompts  # this needs vLLM's attention

        expect_prompts(model, config, block, named["vllm_config"].parallel_config.pipeline_parallel_size > 1)
    return model
