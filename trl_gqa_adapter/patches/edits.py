"""What a patch is made of: edits to other libraries, each of which can be undone."""

import functools
import gc
import inspect
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from dataclasses import make_dataclass
from types import FunctionType, ModuleType
from typing import Any, Protocol, TypeGuard

from trl_gqa_adapter.errors import missing_seam
from trl_gqa_adapter.patches.call import Wrapper, run_wrapper

ABSENT = object()

# A wrapper is looked up when it is called. A patch is applied in the middle of a library's import, which the wrapper's
# own module may have started.
FindWrapper = Callable[[], Wrapper]


class Edit(Protocol):
    def apply(self) -> None: ...

    def undo(self) -> None: ...


class SetAttribute:
    """Sets an attribute of a class or a module."""

    def __init__(self, owner: object, name: str, value: object) -> None:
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

    def __init__(self, registry: MutableMapping[str, object], key: str, value: object) -> None:
        self.registry, self.key, self.value, self.original = registry, key, value, registry[key]

    def apply(self) -> None:
        self.registry[self.key] = self.value

    def undo(self) -> None:
        if self.registry[self.key] is self.value:
            self.registry[self.key] = self.original


class WrapAttribute(SetAttribute):
    """Makes a method, or a module's function, run a wrapper."""

    def __init__(self, owner: object, name: str, find_wrapper: FindWrapper) -> None:
        descriptor = vars(owner).get(name)
        kind = type(descriptor) if isinstance(descriptor, (classmethod, staticmethod)) else None
        original = require(owner, name) if kind is None else vars(owner)[name].__func__
        self.is_applied = False

        @functools.wraps(original)
        def wrapped(*args: object, **kwargs: object) -> object:
            # Once undone, it is still called by any wrapper that another library has put around it.
            return run_wrapper(find_wrapper(), original, args, kwargs) if self.is_applied else original(*args, **kwargs)

        super().__init__(owner, name, wrapped if kind is None else kind(wrapped))

    def apply(self) -> None:
        super().apply()
        self.is_applied = True

    def undo(self) -> None:
        super().undo()
        self.is_applied = False


class WrapFunction:
    """Makes a function run a wrapper, for everyone who holds it already.

    Scripts copy PEFT's functions by `from peft import ...`, into partials and into wrappers of their own, where a new
    attribute would not reach. So the function object stays, and gets the code of `_forward_call`.
    """

    def __init__(self, public: FunctionType, find_wrapper: FindWrapper) -> None:
        self.function, self.find_wrapper = public, find_wrapper
        self.original = FunctionType(public.__code__, public.__globals__, public.__name__, public.__defaults__)
        self.original.__kwdefaults__ = public.__kwdefaults__
        self.original.__annotations__ = public.__annotations__
        self.original.__qualname__ = f"stock {public.__name__}"  # so that `own_function` never finds this copy

    def apply(self) -> None:
        self.function.__kwdefaults__ = {"_trl_gqa_adapter": self}
        is_generator = inspect.isgeneratorfunction(self.original)  # from 3.13, Python warns if that changes
        self.function.__code__ = (_forward_generator if is_generator else _forward_call).__code__
        vars(self.function)["__wrapped__"] = self.original  # for inspect.signature

    def undo(self) -> None:
        self.function.__code__ = self.original.__code__
        self.function.__kwdefaults__ = self.original.__kwdefaults__
        del vars(self.function)["__wrapped__"]

    def run(self, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
        return run_wrapper(self.find_wrapper(), self.original, args, kwargs)


def _forward_call(*args: object, _trl_gqa_adapter: WrapFunction, **kwargs: object) -> object:
    return _trl_gqa_adapter.run(args, kwargs)


def _forward_generator(*args: object, _trl_gqa_adapter: WrapFunction, **kwargs: object) -> Iterator[object]:
    yield from _trl_gqa_adapter.run(args, kwargs)


def add_dataclass_fields(stock: type, fields: Sequence[tuple[str, object, object]]) -> Iterator[Edit]:
    """The class is edited in place, because the user's script may have imported it already."""
    extended = make_dataclass(stock.__name__, fields, bases=(stock,))
    for name in ("__init__", "__repr__", "__eq__", "__dataclass_fields__", *(field[0] for field in fields)):
        yield SetAttribute(stock, name, vars(extended)[name])
    yield SetAttribute(stock, "__annotations__", {**stock.__annotations__, **extended.__annotations__})


def require(owner: object, name: str) -> Any:
    if not hasattr(owner, name):
        path = (
            owner.__name__
            if isinstance(owner, ModuleType)
            else f"{owner.__module__}.{getattr(owner, '__name__', owner)}"
        )
        raise missing_seam(path.partition(".")[0], f"{path}.{name}")
    return getattr(owner, name)


def own_function(module: ModuleType, name: str) -> FunctionType:
    """The function that the module defines under this name, even if another library has put a wrapper in its place."""

    def is_own(candidate: object) -> TypeGuard[FunctionType]:
        is_function = isinstance(candidate, FunctionType) and candidate.__globals__ is vars(module)
        return is_function and getattr(candidate, "__qualname__", None) == name

    if is_own(found := inspect.unwrap(require(module, name), stop=is_own)):
        return found
    for found in gc.get_referrers(vars(module)):  # a function refers to its module's namespace
        if is_own(found):
            return found
    raise missing_seam(module.__name__.partition(".")[0], f"{module.__name__}.{name} of its own")
