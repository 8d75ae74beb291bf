"""`adapter_names`: which adapter each row of this thread's batch uses."""

import threading
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

BASE = "__base__"


@dataclass(frozen=True)
class Batch:
    names: tuple[str, ...]
    modules: Container[object]  # those of the model that was called, and not of an assistant model


class ThreadState(threading.local):
    batch: Batch | None = None


_thread = ThreadState()


def rows_of(module: object) -> tuple[str, ...] | None:
    batch = _thread.batch
    return batch.names if batch is not None and module in batch.modules else None


@contextmanager
def running(batch: Batch) -> Iterator[None]:
    outer, _thread.batch = _thread.batch, batch
    try:
        yield
    finally:
        _thread.batch = outer


@contextmanager
def only(name: str) -> Iterator[None]:
    assert _thread.batch is not None
    with running(replace(_thread.batch, names=(name,))):
        yield
