"""Turns the patches on and off.

Each library has a folder, whose `__init__.py` lists its patches: name, reason, targets and wrappers. A wrapper is the
function that runs in place of its target. Its code is beside that list, and is imported when it is first called.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Literal, NamedTuple

import wrapt

from trl_gqa_adapter import patch_state
from trl_gqa_adapter.patches import peft, torch, trainer, transformers, trl, vllm
from trl_gqa_adapter.patches.table import Patch

PATCHES = [*transformers.PATCHES, *trainer.PATCHES, *peft.PATCHES, *trl.PATCHES, *torch.PATCHES]
_ALL_PATCHES = list(dict.fromkeys([*PATCHES, *vllm.PATCHES]))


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
    _turn_on(vllm.PATCHES)


def _turn_on(patches: list[Patch]) -> None:
    for each in patches:
        each.is_on = True
    with _all_or_nothing():
        for name in dict.fromkeys(name for each in patches for name in each.modules):
            wrapt.register_post_import_hook(_patch_module, name)  # which calls it now if the module is imported


def unpatch() -> None:
    """Restore every original. A model adapted earlier raises until `patch()` is called again."""
    patch_state.patched = False
    for each in reversed(_ALL_PATCHES):
        each.turn_off()  # wrapt cannot take an import hook back


def status() -> list[PatchStatus]:
    """Each patch, why it exists, and whether it is in place."""
    idle: Literal["waiting", "off"] = "waiting" if patch_state.patched else "off"
    return [PatchStatus(each.name, each.reason, "applied" if any(each.applied.values()) else idle) for each in PATCHES]


def _patch_module(module: ModuleType) -> None:
    with _all_or_nothing():
        for each in _ALL_PATCHES:
            each.apply_to(module)


@contextmanager
def _all_or_nothing() -> Iterator[None]:
    try:
        yield
    except BaseException:
        unpatch()
        raise
