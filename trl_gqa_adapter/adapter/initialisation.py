"""A new adapter's values, scales, dtype and device."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from trl_gqa_adapter.adapter.config import LlamaAdapterConfig
from trl_gqa_adapter.adapter.plan import Plan
from trl_gqa_adapter.adapter.prompt import GatedPrompt

INPUT_NORM_NAMES = ("input_layernorm", "operator_norm", "attention_layernorm", "attention_norm", "ln_1", "norm")


def new_prompt(plan: Plan, index: int) -> GatedPrompt:
    config, shapes, attention = plan.config, plan.shapes(index), plan.attentions[index]
    dtype = torch.promote_types(compute_dtype(plan.decoder.owner), torch.float32)
    device = _execution_device(attention)
    prompt = torch.randn(shapes["adaption_prompt"], dtype=dtype, device=device)
    gate = torch.zeros(shapes["adaption_gate"], dtype=dtype, device=device)
    if not isinstance(config, LlamaAdapterConfig):
        return GatedPrompt(prompt, gate, 1.0, 1.0)
    unit = _input_unit(plan.decoder.layers[index], prompt.shape[-1])
    return GatedPrompt(prompt * (unit * config.prompt_std), gate, unit * config.prompt_scale, config.gate_scale)


def compute_dtype(model: nn.Module) -> torch.dtype:
    """Read off the plain parameters: a quantized weight's dtype is that of its storage."""
    plain = (p.dtype for p in model.parameters() if type(p) is nn.Parameter and p.is_floating_point())
    return next(plain, torch.float32)


def _execution_device(module: nn.Module) -> torch.device:
    """An offloaded weight sits on the meta device, and accelerate's hook knows where it will run."""
    hooks = (getattr(part, "_hf_hook", None) for part in module.modules())
    planned = [device for hook in hooks if (device := getattr(hook, "execution_device", None)) is not None]
    present = [parameter.device for parameter in module.parameters() if not parameter.is_meta]
    return torch.device(next(iter(planned + present), "cpu"))


@torch.no_grad()
def _input_unit(layer: nn.Module, width: int) -> float:
    """The power of two nearest to the size of what the layer's input norm puts out, or 1 if that is unknown."""
    norm: Any = next((getattr(layer, name) for name in INPUT_NORM_NAMES if hasattr(layer, name)), None)
    weight = getattr(norm, "weight", None)
    if weight is None or (weight.is_meta and not hasattr(norm, "_hf_hook")):
        return 1.0
    signs = torch.ones(1, 1, width, dtype=weight.dtype, device=_execution_device(norm))
    signs[..., ::2] = -1  # zero mean and unit size, so that the norm's gain alone decides the output
    with _gathered(norm):
        size = norm(signs).float().square().mean().sqrt().item()
    return 2.0 ** round(math.log2(size)) if 0 < size < math.inf else 1.0


def _gathered(module: nn.Module) -> AbstractContextManager[Any]:
    if not any(hasattr(parameter, "ds_id") for parameter in module.parameters()):
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(list(module.parameters()))
