"""A tiny model of any type. A family needs a row in OVERRIDES only if the common shape does not suit it."""

import inspect

import pytest
import transformers
from tiny import SHAPE, from_config, since

# Each applies only to the configs that have it. Windows are shorter than the test input, so that they bite.
SMALL = {
    "head_dim": 16,
    "sliding_window": 6,
    "attention_chunk_size": 6,
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 4),
    **dict.fromkeys(["num_experts_per_tok", "moe_k", "moe_topk"], 2),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace"], 1),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size", "intermediate_size_mlp"], 16),
    **dict.fromkeys(["shared_intermediate_size", "moe_shared_expert_intermediate_size"], 16),
    **dict.fromkeys(["kv_lora_rank", "q_lora_rank"], 16),
    **dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 16),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
    **{"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8},
}
HYBRID = {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2}
# YaRN multiplies cos and sin by a factor, which is part of the rotation: the oracle's position 0 would keep it.
PLAIN_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
# The bare model fails there on input longer than a chunk, and makes a bf16 cache outside generate().
EARLY_LLAMA4 = {"attention_chunk_size": 256, "use_cache": False}
OVERRIDES = {
    "bailing_hybrid": HYBRID,
    "bamba": {"attn_layer_indices": [0, 2]},
    "cohere": {"use_qk_norm": True},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma2": {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 7},
    "gpt_oss": {"rope_scaling": PLAIN_ROPE},
    "granite": {"attention_multiplier": 0.2},
    "granitemoehybrid": {"layer_types": ["attention", "mamba", "attention"]},
    "helium": {"head_dim": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 0, "use_mamba_kernels": False},
    "lara_mini": HYBRID,
    "lfm2_moe": {"layer_types": ["full_attention", "conv", "full_attention"]},
    "lfm3": {"layer_types": ["full_attention", "conv", "full_attention"]},
    "llama4_text": {"no_rope_layers": [1, 1, 0], "floor_scale": 4, **({} if since("4.53") else EARLY_LLAMA4)},
    "nemotron_h": {"hybrid_override_pattern": "*-*"},
    "olmo_hybrid": HYBRID,
    "phi3": {"partial_rotary_factor": 0.5} if since("4.49") else {},
    "qwen3_5_moe_text": HYBRID,
    "qwen3_5_text": HYBRID,
    "qwen3_next": HYBRID,
    "smollm3": {"no_rope_layer_interval": 2},
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 2, "num_heads": 2, "out_hidden_size": 64}
LLAMA4_VISION = {"projector_input_dim": 16, "projector_output_dim": 16, "vision_output_dim": 16}
MULTIMODAL = {
    "gemma3": ("gemma3_text", {**VISION, "image_size": 16, "patch_size": 4}, {"mm_tokens_per_image": 4}),
    "llama4": ("llama4_text", {**VISION, **LLAMA4_VISION}, {"pad_token_id": 0}),
    "mistral3": ("mistral", {**VISION, "model_type": "pixtral", "head_dim": 8}, {}),
    "qwen3_5": ("qwen3_5_text", QWEN_VISION, {}),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN_VISION, {}),
}


def text_options(model_type):
    config_class = transformers.CONFIG_MAPPING[model_type]
    fields = {*inspect.signature(config_class.__init__).parameters, *getattr(config_class, "__dataclass_fields__", ())}
    small = {name: value for name, value in SMALL.items() if name in fields}
    latent = {"num_key_value_heads": SHAPE["num_attention_heads"]} if "kv_lora_rank" in fields else {}
    return {**SHAPE, **small, **latent, **OVERRIDES.get(model_type, {})}


def family_model(model_type, backend="eager", **overrides):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    if model_type not in MULTIMODAL:
        config = transformers.AutoConfig.for_model(model_type, **{**text_options(model_type), **overrides})
        return from_config(config, backend=backend)
    text_type, vision, options = MULTIMODAL[model_type]
    text = {**text_options(text_type), **overrides, "model_type": text_type}
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=dict(vision), **options)
    return from_config(config, transformers.AutoModelForImageTextToText, backend)
