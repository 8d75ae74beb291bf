"""Checks after each pass through the decoder that every module with an adapter on it was called.

An adapter acts through hooks. A fused kernel that reads a module's weights skips them, and so does a replaced module.
"""

import threading
from typing import Any, Protocol

from torch import nn
from torch.utils.hooks import RemovableHandle

from trl_gqa_adapter.compat import despite_checkpoints, is_compiling
from trl_gqa_adapter.errors import SeamError
from trl_gqa_adapter.models.decoder import Decoder


class Mark:
    """Whether a module has been called in this thread's pass. A flag, since a compiled layer could not keep a count."""

    def __init__(self) -> None:
        self._thread = threading.local()  # not a base class, whose attributes torch.compile would fail to write

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Mark, ()

    @property
    def is_set(self) -> bool:
        return getattr(self._thread, "is_set", False)

    def set(self, value: bool = True) -> None:
        if is_compiling():
            despite_checkpoints(self._write, value)
        else:
            self._thread.is_set = value

    def _write(self, value: bool) -> None:
        self._thread.is_set = value


class Attendee(Protocol):
    """The module that hangs on a host as `adaption`. The host's hook sets its mark."""

    mark: Mark

    def is_active(self) -> bool: ...


class Attendance:
    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.expected: dict[nn.Module, tuple[Attendee, int, str]] = {}  # by host: its layer, and its path in that
        self.marks: list[Mark] = []

    def expect(self, host: nn.Module, attendee: Attendee, index: int, path: str) -> None:
        self.expected[host] = attendee, index, path
        self.marks.append(attendee.mark)

    def forget(self, host: nn.Module) -> None:
        self.marks.remove(self.expected.pop(host)[0].mark)

    def attach(self, model: nn.Module) -> list[RemovableHandle]:
        """Two places, since TRL calls the decoder without the model, and Unsloth the model without the decoder."""
        places = dict.fromkeys((model, self.decoder.owner))
        handles = [each.register_forward_pre_hook(self.begin) for each in places]
        return handles + [each.register_forward_hook(self.check) for each in places]

    def begin(self, *_: object) -> None:
        for mark in self.marks:
            mark.set(False)

    def check(self, module: nn.Module, *_: object) -> None:
        if all([mark.is_set for mark in self.marks]):  # noqa: C419 (older releases of torch.compile need the list)
            return
        entered = {index for attendee, index, _ in self.expected.values() if attendee.mark.is_set}
        drops_layers = module.training and getattr(self.decoder.config, "layerdrop", 0) > 0
        for host, (attendee, index, path) in self.expected.items():
            may_be_skipped = drops_layers or index >= self.decoder.config.num_hidden_layers  # or for an early exit
            if not attendee.mark.is_set and attendee.is_active() and (index in entered or not may_be_skipped):
                raise SeamError(self._complaint(host, index, path))

    def _complaint(self, host: nn.Module, index: int, path: str) -> str:
        start = f"The adapter on {path} of layer {index} took no part in this pass, because that {type(host).__name__}"
        if host not in set(self.decoder.layers.modules()):
            return (
                f"{start} was replaced or removed after the adapter was added, as accelerate's mixed_precision: fp8 "
                "does. Turn that off, or change the model before you add the adapter."
            )
        return (
            f"{start} was not called. A fused kernel has probably read its weights instead, as those of Unsloth and "
            "Axolotl and Liger's LigerMLP do. Turn that kernel off. Trainer's use_liger_kernel=True is not affected."
        )


def clear_marks_within(module: nn.Module) -> None:
    """After an attention layer's modules have been called on a prompt, which says nothing of the layer's own input."""
    child: Any
    for child in module.children():
        if "adaption" in child._modules:
            child.adaption.mark.set(False)
        clear_marks_within(child)
