"""What a patch is made of: edits to other libraries, each of which can be undone."""

import functools
import sys
from collections.abc import Callable, Iterable, MutableMapping
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any, Protocol

from trl_gqa_adapter.errors import missing_seam

ABSENT = object()


class Edit(Protocol):
    def apply(self) -> None: ...

    def undo(self) -> None: ...


@dataclass
class Patch:
    name: str
    reason: str
    modules: list[str]  # the patch reaches each of these as soon as it is imported
    edits: Callable[[ModuleType], Iterable[Edit]]


class SetAttribute:
    """Sets an attribute of a class or a module."""

    def __init__(self, owner: Any, name: str, value: Any) -> None:
        self.owner, self.name, self.value = owner, name, value
        self.original = vars(owner).get(name, ABSENT)

    def apply(self) -> None:
        setattr(self.owner, self.name, self.value)

    def undo(self) -> None:
        if vars(self.owner).get(self.name, ABSENT) is not self.value:
            return  # another library has patched it since, and that edit is not ours to drop
        if self.original is ABSENT:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, self.original)


class SetItem:
    """Replaces an entry of a registry."""

    def __init__(self, registry: MutableMapping[Any, Any], key: Any, value: Any) -> None:
        self.registry, self.key, self.value, self.original = registry, key, value, registry[key]

    def apply(self) -> None:
        self.registry[self.key] = self.value

    def undo(self) -> None:
        if self.registry[self.key] is self.value:
            self.registry[self.key] = self.original


class RebindEverywhere:
    """Replaces a function in each module that holds it, the user's script included: `from x import y` copies."""

    def __init__(self, original: Any, replacement: Any) -> None:
        self.original, self.replacement = original, replacement

    def apply(self) -> None:
        self._rebind(self.original, self.replacement)

    def undo(self) -> None:
        self._rebind(self.replacement, self.original)

    @staticmethod
    def _rebind(old: Any, new: Any) -> None:
        for module in list(sys.modules.values()):
            if issubclass(type(module), ModuleType):
                names = object.__getattribute__(module, "__dict__")  # vars() would wake a lazy module
                names.update({name: new for name, value in list(names.items()) if value is old})


def require(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        path = owner.__name__ if isinstance(owner, ModuleType) else f"{owner.__module__}.{owner.__name__}"
        raise missing_seam(path.partition(".")[0], f"{path}.{name}")
    return getattr(owner, name)


def ours(path: str) -> Callable[..., Any]:
    """A function of this package, imported when it is first called.

    A patch is applied in the middle of a library's import, which the function's own module may have started.
    """
    module, _, name = path.rpartition(".")

    def call(*args: Any, **kwargs: Any) -> Any:
        return getattr(import_module(f"trl_gqa_adapter.{module}"), name)(*args, **kwargs)

    return call


def around(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """A function that looks like `original` and runs `wrapper(original, *args, **kwargs)`."""

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return wrapped


def wrap_attribute(owner: Any, name: str, wrapper: Callable[..., Any]) -> Edit:
    original = require(owner, name)
    if isinstance(vars(owner).get(name), classmethod):
        return SetAttribute(owner, name, classmethod(around(original.__func__, wrapper)))
    return SetAttribute(owner, name, around(original, wrapper))


def wrap_everywhere(module: ModuleType, name: str, wrapper: Callable[..., Any]) -> Edit:
    original = require(module, name)
    return RebindEverywhere(original, around(original, wrapper))
