"""The model types that take adaption prompts. The patches, the tests and the docs' table all read this list."""

from enum import Enum


class Keys(Enum):
    """How a layer's keys and values for the prompt are found."""

    PROJECT = "projected"  # k_proj, then k_norm on each head if there is one, and v_proj: the cheaper way
    PROBE = "probed"  # run the layer on the prompt, unrotated, and take what reaches its attention function


_PROJECTED = """
    cohere2 gemma gemma2 gemma3_text glm4 gpt_oss granite llama ministral ministral3 mistral mixtral qwen2 qwen2_moe
    qwen3 qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next smollm3 starcoder2
"""
_PROBED = """
    cohere llama4_text olmo2 olmo3 phi3
"""
FAMILIES = dict.fromkeys(_PROJECTED.split(), Keys.PROJECT) | dict.fromkeys(_PROBED.split(), Keys.PROBE)

# Multimodal types. The prompts go into the text decoder, whose own type must be in FAMILIES.
MULTIMODAL_TYPES = {"gemma3", "llama4", "mistral3", "qwen3_5", "qwen3_5_moe"}

# These also work before transformers 4.48, where attention layers have no dispatch.
HOOK_SEAM_TYPES = ("llama", "mistral")


def modeling_module(model_type: str) -> str:
    folder = model_type.removesuffix("_text").replace("-", "_")
    return f"transformers.models.{folder}.modeling_{folder}"


# Where the attention layers of these types are defined. `register_model_type` adds to it.
MODELING_MODULES = list(dict.fromkeys(map(modeling_module, FAMILIES)))
