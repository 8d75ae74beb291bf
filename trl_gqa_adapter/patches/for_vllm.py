"""What is patched in vLLM, and why. vLLM's own plugin loader turns these on, and none of the others."""

from collections.abc import Iterator
from types import ModuleType

from trl_gqa_adapter import integrations as wrappers
from trl_gqa_adapter.patches.edits import Edit, Patch, WrapAttribute, WrapFunction, own_function
from trl_gqa_adapter.patches.for_transformers import EXPORTED_CONFIG


def load_prompts(module: ModuleType) -> Iterator[Edit]:
    # If a later vLLM has no such function, other models go on working, and an export fails on its prompts' tensors.
    if hasattr(module, "initialize_model"):
        yield WrapFunction(own_function(module, "initialize_model"), lambda: wrappers.vllm_loading.initialize_model)


def check_load_format(module: ModuleType) -> Iterator[Edit]:
    if hasattr(module, "VllmConfig"):
        yield WrapAttribute(module.VllmConfig, "__post_init__", lambda: wrappers.vllm_loading.check_config)


PATCHES = [
    EXPORTED_CONFIG,
    Patch(
        "vllm.load_format",
        "refuses the load formats that would serve an exported model without its prompts",
        ["vllm.config.vllm"],
        check_load_format,
    ),
    Patch(
        "vllm.prompts",
        "adds an exported model's prompts to its attention layers",
        ["vllm.model_executor.model_loader.utils"],
        load_prompts,
    ),
]
