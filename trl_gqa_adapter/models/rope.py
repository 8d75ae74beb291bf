"""Tells whether two models run with the same RoPE.

A model works its frequencies out when it is built. A later change to its config does nothing until it is built again.
"""

import torch
from torch import Tensor, nn

TOLERANCE = 0.01  # wide enough for frequencies that were cast to 16 bits
LOWEST_FREQUENCY = 1e-4  # fp16 is coarse below it
OTHER_ROPE = (
    "The model ran with other RoPE frequencies than its config gives, so the export would differ from it. A change to "
    "model.config after loading has no effect on them."
)


def mean_log_frequency(model: nn.Module) -> float | None:
    """Of the frequencies that the model began with: dynamic RoPE changes the others with the input's length."""
    tables = [
        table.float().flatten().cpu()
        for module in model.modules()
        for name, table in (*vars(module).items(), *module._buffers.items())
        if name.endswith("original_inv_freq") and isinstance(table, Tensor) and not table.is_meta
    ]
    return torch.cat(tables).clamp(min=LOWEST_FREQUENCY).log().mean().item() if tables else None


def has_other_rope(model: nn.Module, expected: float | None) -> bool:
    found = mean_log_frequency(model)
    return found is not None and expected is not None and abs(found - expected) > TOLERANCE
