"""Keeps what an adapter works out from its own tensors, from one decoding step to the next.

It lasts for one call of `generate` or `generate_batch`, or else as long as the model's own key/value cache, which goes
stale in the same ways. Any longer, and an optimizer step, a load or an edit would outdate it.
"""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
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
_batch_calls: dict[object, Store] = {}  # the calls of `generate_batch` in progress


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
    outer = getattr(_thread, "store", None), getattr(_thread, "is_generating", False)
    _thread.store, _thread.is_generating = {}, True
    try:
        yield
    finally:
        _thread.store, _thread.is_generating = outer


@contextmanager
def for_one_batch_call() -> Iterator[None]:
    """Its passes run in another thread, and its paged cache can outlive it."""
    _batch_calls[call := object()] = {}
    try:
        yield
    finally:
        del _batch_calls[call]


def before_pass(decoder: nn.Module, args: object, kwargs: dict[str, Any]) -> None:
    if is_compiling() or getattr(_thread, "is_generating", False):
        return
    if _batch_calls and any(type(each).__name__ == "PagedAttentionCache" for each in kwargs.values()):
        is_recording = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # for later calls too
        _thread.store = None if is_recording else next(reversed(_batch_calls.copy().values()), None)
        return
    cache = _cache_among(kwargs.values())
    earlier = {} if cache is None else _by_cache.pop(cache, {})
    _thread.store = None if torch.is_grad_enabled() else earlier if earlier and cache.get_seq_length() else {}


def after_pass(decoder: nn.Module, args: object, output: object) -> None:
    if is_compiling() or getattr(_thread, "is_generating", False):
        return
    store, _thread.store = getattr(_thread, "store", None), None
    if store and (cache := _cache_among(output.values() if isinstance(output, dict) else ())) is not None:
        _by_cache[cache] = store


def _cache_among(values: Iterable[object]) -> Any:
    """Only these classes tell, without waiting for the device, whether they have been emptied for a new text."""
    return next((each for each in values if type(each).__name__.endswith("DynamicCache")), None)


def attach(decoder: nn.Module) -> list[RemovableHandle]:
    return [
        decoder.register_forward_pre_hook(before_pass, with_kwargs=True),
        decoder.register_forward_hook(after_pass, always_call=True),
    ]
