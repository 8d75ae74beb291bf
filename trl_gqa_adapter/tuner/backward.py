"""Keeps the backward pass out of the frozen layers below the lowest one that trains.

Gradient checkpointing makes the embeddings' output require a gradient, which normally nobody reads. Detaching the
first layer's input then lets autograd start at the first layer that trains. It is done only in a pass where it can
lose nothing. A gradient could be wanted through the backbone's arguments or outputs, through a tensor that a module
holds, or by code that sees a tensor on its way, and `BackwardCut` rules out each.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as global_hooks
from torch.utils.hooks import RemovableHandle

from trl_gqa_adapter.attention.known_code import KNOWN_LIBRARIES, has_known_global_hooks, runs_known_code
from trl_gqa_adapter.compat import Args, Kwargs, checkpointed_layer, has_saved_tensor_hooks, is_compiling
from trl_gqa_adapter.models.decoder import Decoder
from trl_gqa_adapter.per_thread import PerThread

CHECKPOINT = "_gradient_checkpointing_func"
OUTPUTS_OF_LOWER_LAYERS = ("output_hidden_states", "output_attentions")


class BackwardCut:
    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.libraries = KNOWN_LIBRARIES | {decoder.modeling_module.__name__.partition(".")[0]}
        self.may_detach: PerThread[bool] = PerThread()  # decided before the backbone, and used up by the first layer

    def attach(self) -> list[RemovableHandle]:
        return [
            self.decoder.backbone.register_forward_pre_hook(self.before_backbone, with_kwargs=True),
            self.decoder.layers[0].register_forward_pre_hook(self.detach_input),
        ]

    def detach_input(self, layer: object, args: Args) -> Args:
        if not self.may_detach.get():
            return args
        self.may_detach.set(False)
        if not args or not isinstance(args[0], Tensor) or not torch.is_grad_enabled() or _trains(layer):
            return args
        if has_saved_tensor_hooks() and _holds_saved_tensors(args[0].grad_fn):
            return args  # TRL's activation offloading starts afresh only once the backward pass has taken them all back
        return (args[0].detach(), *args[1:])

    def before_backbone(self, backbone: nn.Module, args: Args, kwargs: Kwargs) -> None:
        if is_compiling() or not torch.is_grad_enabled():
            return
        for module in (self.decoder.owner, *self.decoder.layers):  # checkpointing can be turned on at any time
            if CHECKPOINT in vars(module) and not isinstance(getattr(module, CHECKPOINT), Checkpoint):
                setattr(module, CHECKPOINT, Checkpoint(self, module, getattr(module, CHECKPOINT)))
        self.may_detach.set(self._can_lose_nothing(backbone, args, kwargs))

    def _can_lose_nothing(self, backbone: nn.Module, args: Args, kwargs: Kwargs) -> bool:
        if _any_requires_grad([*args, *kwargs.values()]):
            return False
        if any(kwargs.get(name) or getattr(self.decoder.config, name, False) for name in OUTPUTS_OF_LOWER_LAYERS):
            return False
        if global_hooks._global_backward_hooks or global_hooks._global_backward_pre_hooks:
            return False
        if not has_known_global_hooks(self.libraries):
            return False
        for module in self._outside_the_layers(backbone):
            held = (*module._parameters.values(), *module._buffers.values(), *vars(module).values())
            if _any_requires_grad(held) or self._is_watched(module):
                return False
        for layer in self.decoder.layers:
            if any(map(self._is_watched, layer.modules())):
                return False
            if _trains(layer):
                break
        return True

    def _outside_the_layers(self, module: nn.Module) -> Iterator[nn.Module]:
        if module is not self.decoder.layers:
            yield module
            for child in module.children():
                yield from self._outside_the_layers(child)

    def _is_watched(self, module: nn.Module) -> bool:
        """Whether code runs here that may need the module's input to require a gradient."""
        if module._backward_hooks or module._backward_pre_hooks:
            return True
        if getattr(vars(module).get("checkpoint_impl"), "name", None) == "REENTRANT":  # torch's checkpoint wrapper
            return True
        return not runs_known_code(module, self.libraries)


def _any_requires_grad(values: Iterable[object]) -> bool:
    return any(isinstance(value, Tensor) and value.requires_grad for value in values)


def _trains(layer: object) -> bool:
    return not isinstance(layer, nn.Module) or _any_requires_grad(layer.parameters())


class Checkpoint:
    """Stands in for transformers' checkpoint function, the one place that is outside a layer's checkpoint."""

    def __init__(self, cut: BackwardCut, owner: nn.Module, checkpoint: Callable[..., Any]) -> None:
        self.cut, self.owner, self.checkpoint = cut, owner, checkpoint
        self.is_reentrant = getattr(checkpoint, "keywords", {}).get("use_reentrant") is not False

    def __call__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        layer = checkpointed_layer(self.owner, function)
        args = self.cut.detach_input(layer, args)
        if args and isinstance(args[0], Tensor) and not args[0].requires_grad and torch.is_grad_enabled():
            if not _trains(layer):
                return function(*args, **kwargs)
            if self.is_reentrant:  # which looks only at the inputs to see whether there is a backward pass
                args = (args[0].detach().requires_grad_(), *args[1:])
        return self.checkpoint(function, *args, **kwargs)


def _holds_saved_tensors(node: torch.autograd.graph.Node | None) -> bool:
    """Whether this node of the graph, or one before it, keeps a tensor for the backward pass."""
    if node is None:
        return False
    saved = (getattr(node, name) for name in dir(node) if name.startswith("_raw_saved_"))
    return any(saved) or any(_holds_saved_tensors(earlier) for earlier, _ in node.next_functions)


def restore_checkpoint_functions(decoder: Decoder) -> None:
    for module in decoder.owner.modules():
        if isinstance(checkpoint := vars(module).get(CHECKPOINT), Checkpoint):
            setattr(module, CHECKPOINT, checkpoint.checkpoint)
