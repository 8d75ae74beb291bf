"""Keeps the backward pass out of the frozen layers below the lowest adapter.

Gradient checkpointing makes the embeddings' output require a gradient, which nobody reads. When that is all that the
first layer's input leads back to, the input is detached, and autograd starts at the first layer that trains.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from trl_gqa_adapter.adapter.compat import checkpointed_layer, is_compiling
from trl_gqa_adapter.adapter.decoder import Decoder

CHECKPOINT = "_gradient_checkpointing_func"
# Their hooks on the embeddings add noise, gather shards or ask for the idle gradient. Anyone else's may read it.
KNOWN_HOOK_OWNERS = ("torch", "transformers", "peft", "trl", "trl_gqa_adapter")

_thread = threading.local()  # its `input_gradient_is_idle` goes from the backbone's hook to the first layer's


class BeforeBackbone:
    def __init__(self, owner: nn.Module, layers: nn.ModuleList) -> None:
        self.owner, self.layers = owner, layers

    def __call__(self, backbone: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if is_compiling() or not torch.is_grad_enabled():
            return
        for module in (self.owner, *self.layers):  # checkpointing can be turned on at any time
            if CHECKPOINT in vars(module) and not isinstance(getattr(module, CHECKPOINT), Checkpoint):
                setattr(module, CHECKPOINT, Checkpoint(module, getattr(module, CHECKPOINT)))
        asked_for = any(isinstance(value, Tensor) and value.requires_grad for value in (*args, *kwargs.values()))
        _thread.input_gradient_is_idle = (
            not asked_for and not kwargs.get("output_hidden_states") and self._is_inert(backbone)
        )

    def _is_inert(self, module: nn.Module, is_backbone: bool = True) -> bool:
        """Whether nothing outside the layers trains, and nobody else's hook could bring in something that does."""
        if module is self.layers:
            return True
        kinds = () if is_backbone else (module._forward_pre_hooks, module._forward_hooks, module._backward_hooks)
        hooks = (hook for kind in kinds for hook in kind.values())
        return (
            not getattr(module, "_is_replica", False)  # DataParallel's copies do not list their parameters
            and not any(parameter.requires_grad for parameter in module.parameters(recurse=False))
            and all(getattr(hook, "__module__", "").partition(".")[0] in KNOWN_HOOK_OWNERS for hook in hooks)
            and all(self._is_inert(child, is_backbone=False) for child in module.children())
        )


class Checkpoint:
    """Stands in for transformers' checkpoint function, the one place that is outside a layer's checkpoint."""

    def __init__(self, owner: nn.Module, checkpoint: Callable[..., Any]) -> None:
        self.owner, self.checkpoint = owner, checkpoint
        self.is_reentrant = getattr(checkpoint, "keywords", {}).get("use_reentrant") is not False

    def __call__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        layer = checkpointed_layer(self.owner, function)
        args = drop_idle_gradient(layer, args)
        if args and isinstance(args[0], Tensor) and not args[0].requires_grad and torch.is_grad_enabled():
            if not _trains(layer):
                return function(*args, **kwargs)
            if self.is_reentrant:  # which looks only at the inputs to see whether there is a backward pass
                args = (args[0].detach().requires_grad_(), *args[1:])
        return self.checkpoint(function, *args, **kwargs)


def drop_idle_gradient(layer: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    if not getattr(_thread, "input_gradient_is_idle", False):
        return args
    _thread.input_gradient_is_idle = False
    if not args or not isinstance(args[0], Tensor) or not torch.is_grad_enabled() or _trains(layer):
        return args
    return (args[0].detach(), *args[1:])


def _trains(layer: Any) -> bool:
    return not isinstance(layer, nn.Module) or any(parameter.requires_grad for parameter in layer.parameters())


def attach(decoder: Decoder) -> None:
    decoder.backbone.register_forward_pre_hook(BeforeBackbone(decoder.owner, decoder.layers), with_kwargs=True)
    decoder.layers[0].register_forward_pre_hook(drop_idle_gradient)


def restore_checkpoint_functions(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(checkpoint := vars(module).get(CHECKPOINT), Checkpoint):
            setattr(module, CHECKPOINT, checkpoint.checkpoint)
