"""Keeps what an adapter works out from its own tensors, from one decoding step to the next.

It lasts for one `generate` call, or else as long as the model's own key/value cache, which goes stale in the same ways.
Any longer, and an optimizer step, a load or an edit would outdate it.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from trl_gqa_adapter.compat import is_compiling

Value = TypeVar("Value")
Store = dict[object, Any]

_thread = threading.local()  # its `store` is that of the generation or the pass in progress
_by_cache: weakref.WeakKeyDictionary[object, Store] = weakref.WeakKeyDictionary()


def reused(key: object, work_out: Callable[..., Value], *arguments: object) -> Value:
    store = None if torch.is_grad_enabled() else getattr(_thread, "store", None)
    if store is None:
        return work_out(*arguments)
    if key in store:
        kept: Value = store[key]
        return kept
    value = work_out(*arguments)
    if not is_compiling():  # a CUDA graph overwrites its outputs when it next runs
        store[key] = value
    return value


def forget_all() -> None:
    _by_cache.clear()


@contextmanager
def for_one_generation() -> Iterator[None]:
    outer, _thread.store = getattr(_thread, "store", None), {}
    try:
        yield
    finally:
        _thread.store = outer


def before_pass(decoder: nn.Module, args: object, kwargs: dict[str, Any]) -> None:
    if is_compiling() or getattr(_thread, "store", None) is not None:
        return
    cache: Any = kwargs.get("past_key_values")
    # Only this class tells without waiting for the device whether it has been emptied for a new text.
    if type(cache).__name__ == "DynamicCache":
        if torch.is_grad_enabled() or not cache.get_seq_length():
            _by_cache.pop(cache, None)
        _thread.store, _thread.owner = _by_cache.setdefault(cache, {}), decoder


def after_pass(decoder: nn.Module, args: object, output: object) -> None:
    if not is_compiling() and getattr(_thread, "owner", None) is decoder:
        _thread.store = _thread.owner = None


def attach(decoder: nn.Module) -> list[RemovableHandle]:
    return [
        decoder.register_forward_pre_hook(before_pass, with_kwargs=True),
        decoder.register_forward_hook(after_pass, always_call=True),
    ]
