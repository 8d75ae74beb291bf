"""What each library's list of patches is written in."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import reduce
from importlib import import_module
from types import ModuleType

from trl_gqa_adapter.patches.edits import Edit, FindWrapper, WrapAttribute, WrapFunction, own_function, require

Target = Callable[[ModuleType], Iterable[Edit]]  # makes the edits for a module that has just been imported


@dataclass(eq=False)
class Patch:
    name: str
    reason: str
    modules: list[str]  # the patch reaches each of these as soon as it is imported
    targets: list[Target]
    is_on: bool = False
    applied: dict[str, list[Edit]] = field(default_factory=dict)  # by module

    def apply_to(self, module: ModuleType) -> None:
        if self.is_on and module.__name__ in self.modules and module.__name__ not in self.applied:
            done = self.applied[module.__name__] = []
            for edit in (edit for target in self.targets for edit in target(module)):
                edit.apply()
                done.append(edit)

    def turn_off(self) -> None:
        self.is_on = False
        while self.applied:
            for edit in reversed(self.applied.popitem()[1]):
                edit.undo()


def method(path: str, wrapper: FindWrapper, optional: bool = False) -> Target:
    """Wraps the attribute at this dotted path within the module. One that is `optional` is not in every release."""

    def edits(module: ModuleType) -> Iterator[Edit]:
        *owners, name = path.split(".")
        if not optional or _exists(module, path):
            yield WrapAttribute(reduce(require, owners, module), name, wrapper)

    return edits


def function(path: str, wrapper: FindWrapper, optional: bool = False) -> Target:
    """As `method`, for a function that scripts import by name, so that a new attribute would not reach them."""

    def edits(module: ModuleType) -> Iterator[Edit]:
        *owners, name = path.split(".")
        if not optional or _exists(module, path):
            yield WrapFunction(own_function(reduce(require, owners, module), name), wrapper)

    return edits


def only_in(module_name: str, target: Target) -> Target:
    return lambda module: target(module) if module.__name__ == module_name else ()


def _exists(owner: object, path: str) -> bool:
    name, _, rest = path.partition(".")
    return hasattr(owner, name) and (not rest or _exists(getattr(owner, name), rest))


class Later:
    """Stands for a module of wrappers until one of them is needed, since importing it would import torch."""

    def __init__(self, package: str, name: str) -> None:
        self._module = f"{package}.{name}"

    def __getattr__(self, name: str) -> object:
        return getattr(import_module(self._module), name)


def later(package: str, names: str) -> list[Later]:
    return [Later(package, name) for name in names.split()]
