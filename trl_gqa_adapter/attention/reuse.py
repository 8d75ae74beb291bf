"""Keeps what an adapter works out from its own tensors, from one decoding step to the next.

Nothing cheap shows that a tensor has been edited. So values are kept only within one call of `generate`, and only if
none of the user's code can run during it: no logits processor, stopping criterion, streamer, hook or forward of theirs.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import nn

from trl_gqa_adapter.attention.known_code import has_known_global_hooks, is_known, runs_known_code
from trl_gqa_adapter.compat import is_compiling
from trl_gqa_adapter.per_thread import PerThread

Value = TypeVar("Value")


class Generation:
    def __init__(self, model: nn.Module, arguments: Iterable[object]) -> None:
        self.model, self.arguments = model, arguments

    @cached_property
    def kept(self) -> dict[object, Any] | None:
        """None if nothing may be kept. It is worked out when first needed, so other models pay nothing."""
        methods = (*filter(callable, vars(self.model).values()), self.model)
        is_safe = all(map(is_known, methods)) and all(map(_is_inert, (self.model, *self.arguments)))
        return {} if is_safe and has_known_global_hooks() else None


def _is_inert(argument: object) -> bool:
    """Whether `generate` runs only the libraries' code on account of this argument."""
    if isinstance(argument, nn.Module):
        return all(map(runs_known_code, argument.modules()))
    if isinstance(argument, (list, tuple)) and not all(map(_is_inert, argument)):
        return False
    if type(argument).__module__ == "builtins" and not callable(argument):
        return True
    held = filter(callable, getattr(argument, "__dict__", {}).values())  # such as a function for allowed tokens
    return is_known(argument) and all(map(is_known, held))


# No argument leads from `generate` to the hooks, and one call can run two models: the main one and an assistant.
_generation: PerThread[Generation] = PerThread()


def reused(key: object, work_out: Callable[..., Value], *arguments: object) -> Value:
    # A compiled graph, which may be replayed in a later call, works everything out itself.
    generation = None if is_compiling() or torch.is_grad_enabled() else _generation.get()
    if generation is None or (kept := generation.kept) is None:
        return work_out(*arguments)
    if key not in kept:
        kept[key] = work_out(*arguments)
    value: Value = kept[key]
    return value


def for_one_generation(model: nn.Module, arguments: Iterable[object]) -> AbstractContextManager[None]:
    return _generation.set_to(Generation(model, arguments))
