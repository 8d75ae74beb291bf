"""Whether a norm multiplies by its weight, which is an offset of 0, or by 1 + weight, as Gemma's do."""

from typing import Any

import torch

# Class names. The tests run every listed family's norms against this, and `register_model_type` adds to it.
NORMS_THAT_ADD_ONE = {"NemotronLayerNorm1P", "Qwen3NextRMSNorm", "Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm"}
NORMS_THAT_ADD_ONE |= {"GemmaRMSNorm", "Gemma2RMSNorm", "Gemma3RMSNorm", "VaultGemmaRMSNorm"}


def listed_offset(norm: object) -> float:
    """Without running the norm, which may be sharded, or a GPU kernel whose weight is still on the CPU."""
    if isinstance(offset := getattr(norm, "offset", None), float):  # Liger's norms say
        return offset
    return float(any(cls.__name__ in NORMS_THAT_ADD_ONE for cls in type(norm).__mro__))


@torch.no_grad()
def measured_offset(norm: Any) -> float | None:
    """By running it. None if it does neither."""
    if isinstance(offset := getattr(norm, "offset", None), float):
        return offset
    inputs = torch.arange(1, norm.weight.numel() + 1, device=norm.weight.device).sin()
    inputs = inputs.view(1, 1, *norm.weight.shape).to(norm.weight.dtype)
    arguments = [inputs] * (2 if "Gated" in type(norm).__name__ else 1)
    own, sizes = dict(norm._parameters), []
    try:
        for value in (0.0, 1.0):
            norm._parameters.update({name: torch.zeros_like(each) for name, each in own.items() if each is not None})
            norm._parameters["weight"].fill_(value)
            sizes.append(norm.forward(*arguments).float().norm().item())
    finally:
        norm._parameters.update(own)
    fits = (each for each in (0.0, 1.0) if sizes[1] > 0 and abs(sizes[0] / sizes[1] - each / (each + 1)) < 0.01)
    return next(fits, None)
