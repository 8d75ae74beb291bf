"""The prompt's keys come from a second call of the layer's modules. This keeps other libraries' accounts right."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from trl_gqa_adapter.compat import has_saved_tensor_hooks

ZERO3_COUNTER = "ds_grads_remaining"


def release_after_backward(attention: nn.Module, *states: Tensor) -> None:
    """ZeRO-3 releases a module's weights when its count of awaited gradients reaches zero, and counts one call only."""

    def await_one_more(_: Tensor) -> None:
        for module in attention.modules():
            if module is not attention and ZERO3_COUNTER in vars(module):
                setattr(module, ZERO3_COUNTER, 1)

    if ZERO3_COUNTER in vars(attention):
        for tensor in states:
            if tensor.requires_grad:
                tensor.register_hook(await_one_more)


def without_saved_tensor_hooks() -> AbstractContextManager[object]:
    """For work that the backward pass never reaches in part. TRL's offloading would wait for those tensors for ever."""
    if not torch.is_grad_enabled() or not has_saved_tensor_hooks():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(lambda each: each if each.is_leaf else each.detach(), lambda x: x)
