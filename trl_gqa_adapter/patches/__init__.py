"""Turns the patches on and off. The `for_` modules list them, each with its reason."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Literal, NamedTuple

import wrapt

from trl_gqa_adapter import patch_state
from trl_gqa_adapter.patches import for_peft, for_torch, for_transformers, for_trl, for_vllm
from trl_gqa_adapter.patches.edits import Edit, Patch

PATCHES = [*for_transformers.PATCHES, *for_peft.PATCHES, *for_trl.PATCHES, *for_torch.PATCHES]

_wanted: dict[str, Patch] = {}  # those that are on, or waiting for their library
_applied: dict[tuple[str, str], list[Edit]] = {}  # by patch name and module name
_watched: set[str] = set()


class PatchStatus(NamedTuple):
    name: str
    reason: str
    state: Literal["applied", "waiting", "off"]  # a patch waits until its library is imported


def patch() -> None:
    """Patch the libraries that are imported now, and the others when they are. A second call changes nothing."""
    patch_state.patched = True
    _turn_on(PATCHES)


def patch_vllm() -> None:
    """The entry point that every vLLM process calls, whatever model it serves."""
    _turn_on(for_vllm.PATCHES)


def _turn_on(patches: list[Patch]) -> None:
    _wanted.update({each.name: each for each in patches})
    with _all_or_nothing():
        for name in dict.fromkeys(name for each in patches for name in each.modules):
            if name not in _watched:
                _watched.add(name)
                wrapt.register_post_import_hook(_patch_module, name)
            elif name in sys.modules:
                _patch_module(sys.modules[name])


def unpatch() -> None:
    """Restore every original. A model adapted earlier raises until `patch()` is called again."""
    patch_state.patched = False
    _wanted.clear()  # wrapt cannot take an import hook back
    while _applied:
        for edit in reversed(_applied.popitem()[1]):
            edit.undo()


def status() -> list[PatchStatus]:
    """Each patch, why it exists, and whether it is in place."""
    applied = {name for (name, _), edits in _applied.items() if edits}
    idle: Literal["waiting", "off"] = "waiting" if patch_state.patched else "off"
    return [PatchStatus(each.name, each.reason, "applied" if each.name in applied else idle) for each in PATCHES]


def _patch_module(module: ModuleType) -> None:
    with _all_or_nothing():
        for each in list(_wanted.values()):
            key = (each.name, module.__name__)
            if module.__name__ in each.modules and key not in _applied:
                done = _applied[key] = []
                for edit in each.edits(module):
                    edit.apply()
                    done.append(edit)


@contextmanager
def _all_or_nothing() -> Iterator[None]:
    try:
        yield
    except BaseException:
        unpatch()
        raise
