"""Copies of a module that an adapter can be folded into, while the model stays as it is."""

from typing import TypeVar

import torch
from torch import nn

from trl_gqa_adapter.models.decoder import base_children

Module = TypeVar("Module", bound=nn.Module)


def shallow_copy(module: Module) -> Module:
    """It shares the module's weights and children, and can be given others."""
    twin = module.__new__(type(module))  # `copy.copy` refuses a module with a parametrization
    vars(twin).update(vars(module))
    vars(twin).pop("forward", None)  # a replaced one is bound to the original
    twin._parameters, twin._modules = dict(module._parameters), dict(module._modules)
    return twin


def with_own_weights(module: nn.Module, least_dtype: torch.dtype | None = None) -> nn.Module:
    """Weights that are narrower than `least_dtype` are widened to it. Adapters are left out."""
    twin = shallow_copy(module)
    twin._modules = {name: with_own_weights(child, least_dtype) for name, child in base_children(module).items()}
    for name, weight in module.named_parameters(recurse=False):
        is_widened = least_dtype is not None and weight.is_floating_point() and least_dtype.itemsize > weight.itemsize
        copied = weight.detach().to(least_dtype if is_widened else weight.dtype, copy=True)
        twin._parameters[name] = nn.Parameter(copied, requires_grad=False)
    return twin
