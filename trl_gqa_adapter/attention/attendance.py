"""Checks after each pass through the decoder that every module with an adapter on it was called.

An adapter acts through hooks. A fused kernel that reads a module's weights skips them, and so does a replaced module.
"""

from dataclasses import dataclass
from typing import Protocol, cast

from torch import nn
from torch.utils.hooks import RemovableHandle

from trl_gqa_adapter.errors import SeamError
from trl_gqa_adapter.models.decoder import SLOT, Decoder, base_children
from trl_gqa_adapter.per_thread import PerThread

STALE_COPY = (
    " Or the model is a deepcopy whose replaced forward still runs the original, as after TRL 1.21's SFTTrainer. Then "
    "save the adapter, and load it onto a new base."
)


class Attendee(Protocol):
    """A module of ours that hangs on one of the base's, its host. The host's hook sets `was_called`."""

    was_called: PerThread[bool]  # in this pass. A flag, since a compiled layer could not keep a count.

    def is_active(self) -> bool: ...


@dataclass
class Expected:
    attendee: Attendee
    host: nn.Module
    index: int  # of the host's layer
    path: str  # of the host, within that


class Attendance:
    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.expected: list[Expected] = []

    def expect(self, attendee: Attendee, host: nn.Module, index: int, path: str) -> None:
        self.expected.append(Expected(attendee, host, index, path))

    def forget(self, attendee: Attendee) -> None:
        self.expected = [each for each in self.expected if each.attendee is not attendee]

    def attach(self, model: nn.Module) -> list[RemovableHandle]:
        """Two places, since TRL calls the decoder without the model, and Unsloth the model without the decoder."""
        places = dict.fromkeys((model, self.decoder.owner))
        handles = [each.register_forward_pre_hook(self.begin) for each in places]
        return handles + [each.register_forward_hook(self.check) for each in places]

    def begin(self, *_: object) -> None:
        for each in self.expected:
            each.attendee.was_called.set(False)

    def check(self, module: nn.Module, *_: object) -> None:
        absent = [each for each in self.expected if not each.attendee.was_called.get() and each.attendee.is_active()]
        if not absent:
            return
        entered = {each.index for each in self.expected if each.attendee.was_called.get()}
        drops_layers = module.training and getattr(self.decoder.config, "layerdrop", 0) > 0
        for each in absent:
            may_be_skipped = drops_layers or each.index >= self.decoder.config.num_hidden_layers  # an early exit
            if each.index in entered or not may_be_skipped:
                raise SeamError(self._complaint(each, ran_nothing=not entered))

    def _complaint(self, absent: Expected, ran_nothing: bool) -> str:
        start = f"The adapter on {absent.path} of layer {absent.index} took no part in this pass, because that module"
        if absent.host not in set(self.decoder.layers.modules()):
            return (
                f"{start} was replaced or removed after the adapter was added, as accelerate's mixed_precision: fp8 "
                "does. Turn that off, or change the model before you add the adapter."
            )
        return (
            f"{start} was not called. A fused kernel has probably read its weights instead, as those of Unsloth and "
            "Axolotl and Liger's LigerMLP do. Turn that kernel off. Trainer's use_liger_kernel=True is not affected."
        ) + (STALE_COPY if ran_nothing else "")


def forget_calls_within(module: nn.Module) -> None:
    """After an attention layer's modules have been called on a prompt, which says nothing of the layer's own input."""
    for child in base_children(module).values():
        for name, attendee in child._modules.items():
            if name.startswith(SLOT):
                cast(Attendee, attendee).was_called.set(False)
        forget_calls_within(child)
