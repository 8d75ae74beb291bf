"""The adapter computes the formula, for any head layout, batch layout, backend and precision."""

import copy
import random

import peft
import pytest
import torch
import transformers
from oracles import llama_batch_logits, llama_logits
from tiny import (
    IDS,
    assert_far,
    assert_near,
    enable_checkpointing,
    generate,
    gradients,
    logits,
    lora_config,
    needs,
    new_adapter,
    pretend_trained,
    prompt_config,
    saved_prompts,
    since,
    tiny_model,
    tokens,
    trainable,
    trained_adapter,
)

from trl_gqa_adapter import LlamaAdapterConfig


def random_layout(draw):
    model_type, kv_heads = draw.choice(["llama", "mistral"]), draw.choice([1, 2, 3])
    heads, head_dim = kv_heads * draw.choice([1, 2, 4]), draw.choice([4, 8, 12])
    shape = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "hidden_size": heads * head_dim}
    if since("4.45") and draw.random() < 0.5:
        shape |= {"head_dim": head_dim, "hidden_size": heads * draw.choice([6, 10])}
    if since("4.35") and model_type == "llama":
        shape["attention_bias"] = draw.random() < 0.5
    return tiny_model(model_type, backend=draw.choice(["eager", "sdpa"]), **shape)


@pytest.mark.parametrize("seed", range(24))
def test_logits_and_gradients_match_the_oracle(seed):
    draw = random.Random(seed)
    base = random_layout(draw)
    shape = {"adapter_len": draw.choice([1, 3, 20]), "adapter_layers": draw.randint(1, 3)}
    config = prompt_config(**shape) if seed % 3 else LlamaAdapterConfig(**shape, gate="per_head")
    model = new_adapter(base, config)
    assert torch.equal(logits(model), logits(base))

    prompts = saved_prompts(pretend_trained(model))
    leaves = [tensor.requires_grad_() for pair in prompts.values() for tensor in pair]
    actual, expected = model(input_ids=IDS).logits, llama_batch_logits(base, prompts, IDS)
    assert_near(actual, expected)
    assert_near(logits(model), expected)  # without gradients, the queries are grouped

    direction = torch.randn_like(actual)
    ours = torch.autograd.grad((actual * direction).sum(), list(trainable(model).values()))
    theirs = torch.autograd.grad((expected * direction).sum(), leaves)
    for name, our_gradient, their_gradient in zip(trainable(model), ours, theirs, strict=True):
        owner, _, kind = name.rpartition(".")
        assert_near(our_gradient / model.get_submodule(owner).step_size(kind), their_gradient, 2e-3)


@pytest.mark.parametrize("seed", range(8))
def test_padding_on_either_side(seed):
    draw = random.Random(seed)
    base = random_layout(draw)
    model = trained_adapter(base)
    mask = torch.arange(12) < torch.tensor([[draw.randint(1, 12)] for _ in range(3)])
    mask, ids = mask.flip(1) if seed % 2 else mask, tokens(3, 12)
    padded = logits(model, ids * mask, attention_mask=mask.long(), position_ids=(mask.cumsum(1) - 1).clamp(min=0))
    for row in range(3):
        assert_near(padded[row, mask[row]], llama_logits(base, saved_prompts(model), ids[row, mask[row]]))


@needs("4.54", "keeping packed examples apart without FlashAttention")
@pytest.mark.parametrize("seed", range(4))
def test_packed_examples(seed):
    draw = random.Random(seed)
    base = random_layout(draw)
    model, lengths = trained_adapter(base), [draw.randint(1, 9) for _ in range(4)]
    ids, positions = tokens(sum(lengths)), torch.cat([torch.arange(length) for length in lengths])
    expected = torch.cat([llama_logits(base, saved_prompts(model), example) for example in ids.split(lengths)])
    assert_near(logits(model, ids[None], position_ids=positions[None], use_cache=False)[0], expected)


@needs("4.51", "registering an attention function")
def test_a_backend_with_flash_attentions_layouts(base):
    """FlashAttention needs a GPU. Like it, this takes no mask, ungrouped keys, and returns tokens before heads."""

    def causal_only(module, query, key, value, attention_mask, scaling=None, **kwargs):
        assert not any("adaption" in name for name in kwargs)
        key, value = (x.repeat_interleave(module.num_key_value_groups, 1) for x in (key, value))
        output = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scaling)
        return output.transpose(1, 2), None

    transformers.AttentionInterface.register("causal_only", causal_only)
    model = trained_adapter(base)
    model.config._attn_implementation = "causal_only"
    assert_near(logits(model), llama_batch_logits(base, saved_prompts(model), IDS))


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_cached_generation(model_type):
    base = tiny_model(model_type)
    model = trained_adapter(base)
    result = generate(model, output_scores=True, return_dict_in_generate=True)
    expected = llama_batch_logits(base, saved_prompts(model), result.sequences[:, :-1])[:, -5:]
    assert_near(torch.stack(result.scores, 1)[..., 3:], expected[..., 3:])  # min_new_tokens masks the end token


@pytest.mark.parametrize("reentrant", [True, False])
def test_gradient_checkpointing(base, reentrant):
    model = trained_adapter(base).train()
    expected = gradients(model)
    enable_checkpointing(model, reentrant)
    assert_near(gradients(model), expected)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=needs("2.2", "CPU fp16", torch))])
def test_the_adapter_is_fp32_over_any_base(base, dtype, autocast):
    model = trained_adapter(base.to(dtype))
    with torch.autocast("cpu", dtype=dtype, enabled=autocast):
        assert_near(logits(model), llama_batch_logits(base, saved_prompts(model), IDS), 0.08)
        found = gradients(model)
    assert all(gradient.dtype == torch.float32 and gradient.any() for gradient in found.values())


@needs("0.12", "autocast_adapter_dtype", peft)
def test_autocast_adapter_dtype_false(base):
    model = peft.get_peft_model(base.bfloat16(), prompt_config(), autocast_adapter_dtype=False)
    assert {gradient.dtype for gradient in gradients(pretend_trained(model)).values()} == {torch.bfloat16}


def test_a_plain_config_starts_as_stock_peft_does(base):
    for prompt, gate in saved_prompts(new_adapter(base, adapter_len=100)).values():
        assert prompt.shape == (1, 100, 64) and abs(prompt.std() - 1) < 0.05 and gate.tolist() == [0]


def test_lora_added_to_the_projections_later(base):
    model, config = trained_adapter(base), lora_config()
    logits(model)
    config.target_modules, config.init_lora_weights = ["q_proj", "k_proj", "o_proj"], False
    prompts, merged = saved_prompts(model), copy.deepcopy(base)
    peft.inject_adapter_in_model(config, model.get_base_model(), "lora")
    for name, module in model.get_base_model().named_modules():
        if hasattr(module, "lora_A"):
            merged.get_submodule(name).weight.data += module.get_delta_weight("lora")
    assert_far(logits(merged), logits(base))
    assert_near(logits(model), llama_batch_logits(merged, prompts, IDS))
