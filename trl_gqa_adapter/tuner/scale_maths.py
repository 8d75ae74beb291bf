"""V2's change to a module's output y, given its input x: y * (1 + scale) + x @ down @ up."""

from typing import Any

import torch
from torch import Tensor

from trl_gqa_adapter.compat import is_compiling

_is_in_torch_func = torch._C._are_functorch_transforms_active


def scaled(x: Tensor, y: Tensor, scale: Tensor, down: Tensor | None = None, up: Any = None) -> Tensor:
    """1 + scale is never formed, since in 16 bits that would round a small scale away."""
    if down is None:
        return torch.addcmul(y, y, scale)
    if torch.is_grad_enabled() and down.dim() == 2 and not is_compiling() and not _is_in_torch_func():
        output: Tensor = FusedBackward.apply(x.to(y), y, scale, down, up)
        return output
    return _scaled(x.to(y), y, scale, down, up)[0]


def _scaled(x: Tensor, y: Tensor, scale: Tensor, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    hidden, output = _product(x, down), torch.addcmul(y, y, scale)
    return (output.addcmul_(hidden, up) if hidden.shape[-1] == 1 else output.add_(hidden @ up)), hidden


def _product(left: Tensor, right: Tensor) -> Tensor:
    return left * right if left.shape[-1] == 1 else left @ right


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
        to_hidden = rows @ up.T
        hidden = x @ down if torch.is_grad_enabled() else hidden.to(rows)  # a second derivative needs its history
        return (
            _product(to_hidden, down.T).view(x.shape),
            torch.addcmul(gradient, gradient, scale),
            (rows * y.reshape(rows.shape)).sum(0),
            (to_hidden.T @ x.reshape(len(rows), -1)).T,
            hidden.reshape(len(rows), -1).T @ rows,
        )
