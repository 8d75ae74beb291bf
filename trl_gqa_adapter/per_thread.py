"""A value that each thread sees its own of. It belongs to one model, and a copy of that model gets a new one."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from trl_gqa_adapter.compat import despite_checkpoints, is_compiling

Value = TypeVar("Value")


class PerThread(Generic[Value]):
    def __init__(self) -> None:
        self._thread = threading.local()  # not a base class, whose attributes torch.compile would fail to write

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return PerThread, ()

    def get(self) -> Value | None:
        return getattr(self._thread, "value", None)

    def set(self, value: Value | None) -> None:
        if is_compiling():
            despite_checkpoints(self._write, value)
        else:
            self._thread.value = value

    def _write(self, value: Value | None) -> None:
        self._thread.value = value

    @contextmanager
    def set_to(self, value: Value) -> Iterator[None]:
        before = self.get()
        self.set(value)
        try:
            yield
        finally:
            self.set(before)
