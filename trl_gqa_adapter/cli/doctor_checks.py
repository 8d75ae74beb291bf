"""The doctor's numeric checks. Each returns a relative error."""

import tempfile
from typing import Any

import peft
import torch
import transformers
from torch import Tensor

from trl_gqa_adapter.neftune.noise import EmbeddingNoise

HEADS, KV_HEADS, HEAD_WIDTH, TOKENS, ROPE_BASE = 4, 2, 8, 6, 10000.0
IDS = torch.arange(TOKENS)[None]


def tiny_llama() -> Any:
    torch.manual_seed(0)
    shape = {"hidden_size": HEADS * HEAD_WIDTH, "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
    sizes = {"vocab_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "initializer_range": 0.2}
    return transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**shape, **sizes)).eval()


def adapted_llama() -> tuple[Any, Tensor, Tensor]:
    model = peft.get_peft_model(tiny_llama(), peft.AdaptionPromptConfig(adapter_len=3, adapter_layers=1))
    prompt, gate = (parameter for parameter in model.parameters() if parameter.requires_grad)
    gate.data.fill_(0.7)
    return model, prompt, gate


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float(((actual - expected).norm() / expected.norm()).detach())


def attention_output(model: Any, layer: Any) -> Tensor:
    outputs = []
    with layer.self_attn.register_forward_hook(lambda module, args, output: outputs.append(output[0][0])):
        model(input_ids=IDS)
    return outputs[0]


def formula() -> float:
    """What the prompt adds to the layer's output, and the gradients of that, against a loop over the heads."""
    base = tiny_llama()
    layer, (model, prompt, gate) = base.model.layers[0], adapted_llama()
    attention = layer.self_attn
    queries = attention.q_proj(layer.input_layernorm(base.model.embed_tokens(IDS[0]))).split(HEAD_WIDTH, -1)
    keys, values = (project(prompt[0]).split(HEAD_WIDTH, -1) for project in (attention.k_proj, attention.v_proj))
    angles = torch.outer(IDS[0], ROPE_BASE ** (-torch.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH))
    heads = []
    for head, query in enumerate(queries):
        first, second = query.chunk(2, -1)
        sin, cos = angles.sin(), angles.cos()
        turned = torch.cat([first * cos - second * sin, first * sin + second * cos], -1)
        shared = head // (HEADS // KV_HEADS)
        heads.append(gate * (turned @ keys[shared].T / HEAD_WIDTH**0.5).softmax(-1) @ values[shared])
    expected = attention.o_proj(torch.cat(heads, -1))
    actual = attention_output(model, model.get_base_model().model.layers[0]) - attention_output(base, layer)
    gradients = (torch.autograd.grad(term.square().sum(), (prompt, gate)) for term in (actual, expected))
    return max(relative_error(actual, expected), *map(relative_error, *gradients))


def save_and_reload() -> float:
    model = adapted_llama()[0]
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        reloaded = peft.PeftModel.from_pretrained(tiny_llama(), folder)
        return relative_error(reloaded(input_ids=IDS).logits, model(input_ids=IDS).logits)


def neftune_scale() -> float:
    """The same draws must shrink by sqrt(2) when the example doubles in length."""
    model, seen = tiny_llama().train(), []
    noise = EmbeddingNoise(model, 5.0, "example", lambda: True)
    model.model.layers[0].input_layernorm.register_forward_pre_hook(lambda module, args: seen.append(args[0]))
    for length in (TOKENS // 2, TOKENS):
        noise.reseed(0, 0, 0)
        model(input_ids=IDS, attention_mask=(length > IDS).long())
    short, long = ((inputs - model.model.embed_tokens.weight[IDS])[:, : TOKENS // 2] for inputs in seen)
    return relative_error(short, long * 2**0.5)


CHECKS = {"outputs and gradients": formula, "save and reload": save_and_reload, "NEFTune's scale": neftune_scale}
