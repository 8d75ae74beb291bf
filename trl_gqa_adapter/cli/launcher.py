"""Runs a script or a module as `python` would, with the patches on."""

import builtins
import os
import runpy
import sys
from collections.abc import Callable
from importlib import import_module, util
from importlib.machinery import SourceFileLoader
from multiprocessing import spawn
from types import ModuleType
from typing import Any

from trl_gqa_adapter.patches import PATCHES, patch
from trl_gqa_adapter.patches.edits import Patch, WrapAttribute


class PatchWhenUnpickled:
    def __reduce__(self) -> tuple[Any, ...]:
        return import_module, ("trl_gqa_adapter.auto",)


def _with_patches(get_preparation_data: Callable[..., Any], *args: Any) -> Any:
    """A spawned process unpickles this dict before anything else, and ignores keys that it does not know."""
    return {**get_preparation_data(*args), "trl_gqa_adapter": PatchWhenUnpickled()}


SPAWN = Patch(
    "multiprocessing.spawn",
    "a spawned worker imports the unedited script afresh, which would leave it unpatched",
    [spawn.__name__],
    lambda module: [WrapAttribute(module, "get_preparation_data", lambda: _with_patches)],
)


def run_script(script: str, arguments: list[str]) -> int:
    if not os.path.isfile(script):
        return _refuse(f"no such file: {script}")
    path = os.path.abspath(script)
    sys.argv = [script, *arguments]
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    _turn_on()
    # runpy.run_path would make __file__ relative, and put our own __main__ back before the script's atexit hooks run.
    loader = SourceFileLoader("__main__", path)
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__file__=path, __loader__=loader, __builtins__=builtins, __cached__=None)
    exec(loader.source_to_code(loader.get_data(path), path), vars(main))
    return 0


def run_module(name: str, arguments: list[str]) -> int:
    sys.argv = ["-m", *arguments]
    _turn_on()
    parts = name.split(".")
    if not all(parts) or not all(util.find_spec(".".join(parts[: depth + 1])) for depth in range(len(parts))):
        return _refuse(f"no module named {name}")
    runpy.run_module(name, run_name="__main__", alter_sys=True)
    return 0


def _turn_on() -> None:
    PATCHES.append(SPAWN)
    patch()


def _refuse(message: str) -> int:
    print(f"trl_gqa_adapter: {message}", file=sys.stderr)
    return 2
