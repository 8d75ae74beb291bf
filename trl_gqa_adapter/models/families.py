"""The model types that take adaption prompts. The patches, the tests and the docs' table all read this list."""

from enum import Enum


class KeySource(Enum):
    """How a layer's keys and values for the prompt are found."""

    PROJECT = "projected"  # k_proj, then k_norm on each head if there is one, and v_proj: the cheaper way
    PROBE = "probed"  # run the layer on the prompt, unrotated, and take what reaches its attention function


_PROJECTED = """
    cohere2 gemma gemma2 gemma3_text glm4 gpt_oss granite llama ministral ministral3 mistral mixtral qwen2 qwen2_moe
    qwen3 qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next smollm3 starcoder2
"""
_PROBED = """
    afmoe apertus apertus1p5_text arcee aria_text axk1 bailing_hybrid bamba beam biogpt bitnet cohere cohere2_moe cwm
    deepseek_v2 deepseek_v3 dots1 ergo ernie4_5 ernie4_5_moe exaone exaone4 exaone_moe falcon_h1 flex_olmo flint glm
    glm4_moe glm4_moe_lite gpt_bigcode gpt_neox granite_swa granitemoe granitemoe_swa granitemoehybrid
    granitemoeshared helium hunyuan_v1_dense hunyuan_v1_moe hy_v3 hyperclovax internlm3 iquestcoder jais2 jamba
    kolibri1 laguna lara_mini lfm2 lfm2_moe lfm3 llama4_text mellum mimo_v2_flash minicpm3 minicpm5_moe minimax
    minimax_m2 modernbert-decoder nanochat nemotron nemotron_h olmo olmo2 olmo3 olmo_hybrid olmoe opt param2moe
    persimmon phi phi3 phimoe sarvam_mla sarvam_moe seed_oss solar_open stablelm vaultgemma youtu
"""
FAMILIES = dict.fromkeys(_PROJECTED.split(), KeySource.PROJECT) | dict.fromkeys(_PROBED.split(), KeySource.PROBE)

# Multimodal types. The prompts go into the text decoder, whose own type must be in FAMILIES.
MULTIMODAL_TYPES = {"fuyu", "gemma3", "llama4", "mistral3", "qwen3_5", "qwen3_5_moe"}

# These also work where their layers have no dispatch: before transformers 4.48, and for qwen2_moe before 5.0.
HOOK_SEAM_TYPES = ("llama", "mistral", "qwen2", "qwen2_moe")

# vLLM serves an export with prompts for these. Its code for some other types reorders the channels of a query.
VLLM_TYPES = {"gemma", "gemma2", "gemma3_text", "llama", "mistral", "phi3", "qwen2", "qwen3"}


def modeling_module(model_type: str) -> str:
    folder = model_type.removesuffix("_text").replace("-", "_")
    return f"transformers.models.{folder}.modeling_{folder}"


# Where the attention layers of these types are defined. `register_model_type` adds to it.
MODELING_MODULES = list(dict.fromkeys(map(modeling_module, FAMILIES)))
