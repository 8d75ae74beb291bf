"""Reads what a new adapter needs to know from the base model, however that is quantized, offloaded or partitioned."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

INPUT_NORM_NAMES = ("input_layernorm", "operator_norm", "attention_layernorm", "attention_norm", "ln_1", "norm")


def compute_dtype(model: nn.Module) -> torch.dtype:
    """Read off the plain parameters: a quantized weight's dtype is that of its storage."""
    plain = (p.dtype for p in model.parameters() if type(p) is nn.Parameter and p.is_floating_point())
    return next(plain, torch.float32)


def execution_device(module: nn.Module) -> torch.device:
    """An offloaded weight sits on the meta device, and accelerate's hook knows where it will run."""
    hooks = (getattr(part, "_hf_hook", None) for part in module.modules())
    planned = [device for hook in hooks if (device := getattr(hook, "execution_device", None)) is not None]
    present = [parameter.device for parameter in module.parameters() if not parameter.is_meta]
    return torch.device(next(iter(planned + present), "cpu"))


@torch.no_grad()
def input_unit(layer: nn.Module, width: int) -> float:
    """The power of two nearest to the size of what the layer's input norm puts out, or 1 if that is unknown."""
    norm: Any = next((getattr(layer, name) for name in INPUT_NORM_NAMES if hasattr(layer, name)), None)
    weight = getattr(norm, "weight", None)
    if weight is None or (weight.is_meta and not hasattr(norm, "_hf_hook")):
        return 1.0
    signs = torch.ones(1, 1, width, dtype=weight.dtype, device=execution_device(norm))
    signs[..., ::2] = -1  # zero mean and unit size, so that the norm's gain alone decides the output
    with _gathered(norm):
        size = norm(signs).float().square().mean().sqrt().item()
    return 2.0 ** round(math.log2(size)) if 0 < size < math.inf else 1.0


@torch.no_grad()
def projection_matrix(attention: nn.Module, name: str) -> Tensor | None:
    """A copy of this projection's weight, or None if the layer has none of its own or stores it in another form."""
    projection: Any = getattr(attention, name, None)
    weight = getattr(projection, "weight", None)
    if not isinstance(weight, Tensor) or weight.is_meta:
        return None
    with _gathered(projection):
        matrix = _dequantized(projection, weight)
        shape = (getattr(projection, "out_features", None), getattr(projection, "in_features", None))
        return matrix.to(torch.float32, copy=True) if matrix is not None and matrix.shape == shape else None


def _dequantized(projection: Any, weight: Any) -> Tensor | None:
    # bitsandbytes quantizes a weight when it reaches its device, so one of its classes can still hold plain floats.
    kind = type(weight).__name__
    if kind == "Params4bit" and weight.quant_state is not None:
        from bitsandbytes.functional import dequantize_4bit

        state = weight.quant_state
        if getattr(state, "packing_format_for_cpu", False):  # inference on some CPUs rearranges the bits
            return None
        device = getattr(state, "absmax", weight).device  # loading for FSDP parks the bits alone on the CPU
        matrix: Tensor = dequantize_4bit(weight.data.to(device), state)
        return matrix
    if kind == "Int8Params" and not weight.is_floating_point():
        row_sizes = projection.state.SCB if weight.SCB is None else weight.SCB  # the first forward pass moves them
        return None if row_sizes is None else weight.data * row_sizes.to(weight.device)[:, None] / 127
    return weight.data if kind in ("Parameter", "Params4bit", "Int8Params") and weight.is_floating_point() else None


def _gathered(module: nn.Module) -> AbstractContextManager[Any]:
    if not any(hasattr(parameter, "ds_id") for parameter in module.parameters()):
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(list(module.parameters()))
