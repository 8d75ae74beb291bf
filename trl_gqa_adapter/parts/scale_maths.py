"""V2's change to a module's output y, given its input x: y * (1 + scale) + x @ down^T @ up.

`down` is (rank, inputs), and `up` is (rank, outputs).
"""

from typing import Any

import torch
from torch import Tensor

from trl_gqa_adapter.compat import is_compiling

SMALL = 2**17  # in elements. Up to here, a CPU takes longer to set up a bf16 matrix product than to multiply and sum.

_is_in_torch_func = torch._C._are_functorch_transforms_active


def scaled(x: Tensor, y: Tensor, scale: Tensor, down: Tensor | None = None, up: Tensor | None = None) -> Tensor:
    """1 + scale is never formed, since in 16 bits that would round a small scale away."""
    if down is None or up is None:
        return torch.addcmul(y, y, scale)
    if torch.is_grad_enabled() and down.dim() == 2 and not is_compiling() and not _is_in_torch_func():
        output: Tensor = FusedBackward.apply(x.to(y), y, scale, down, up)
        return output
    return _scaled(x.to(y), y, scale, down, up)[0]


def _scaled(x: Tensor, y: Tensor, scale: Tensor, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    hidden, output = _dots(x, down), torch.addcmul(y, y, scale)
    return (output.addcmul_(hidden, up) if hidden.shape[-1] == 1 else output.add_(hidden @ up)), hidden


def _dots(rows: Tensor, vectors: Tensor) -> Tensor:
    return (rows * vectors).sum(-1, True) if vectors.shape[-2] == 1 and _is_small(rows) else rows @ vectors.mT


def _weighted_sums(weights: Tensor, rows: Tensor) -> Tensor:
    return (weights * rows).sum(0, True) if weights.shape[-1] == 1 and _is_small(rows) else weights.T @ rows


def _is_small(rows: Tensor) -> bool:
    return rows.is_cpu and rows.dtype == torch.bfloat16 and not is_compiling() and rows.numel() <= SMALL


class FusedBackward(torch.autograd.Function):
    """Left to autograd, the backward pass would go over the activations several more times."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, scale: Tensor, down: Tensor, up: Tensor) -> Tensor:
        output, hidden = _scaled(x, y, scale, down, up)
        ctx.save_for_backward(x, y, hidden, scale, down, up)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, y, hidden, scale, down, up = ctx.saved_tensors
        rows = gradient.reshape(-1, y.shape[-1])
        to_hidden = _dots(rows, up)
        hidden = _dots(x, down) if torch.is_grad_enabled() else hidden.to(rows)  # a second derivative needs its history
        return (
            (to_hidden * down if down.shape[0] == 1 else to_hidden @ down).view(x.shape),
            torch.addcmul(gradient, gradient, scale),
            (rows * y.reshape(rows.shape)).sum(0),
            _weighted_sums(to_hidden, x.reshape(-1, x.shape[-1])),
            _weighted_sums(hidden.reshape(to_hidden.shape), rows),
        )
