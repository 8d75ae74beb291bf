"""The record of what adaption prompts have added to one model. Saving, switching and removing all go by it."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING

from torch import nn

from trl_gqa_adapter.attention.attendance import Attendance
from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.models.decoder import SLOT, Decoder
from trl_gqa_adapter.models.history import bare_model
from trl_gqa_adapter.parts.layer import AdaptionLayer, RowNames, attach_layer, detach_layer
from trl_gqa_adapter.parts.part import Part, PartPlan
from trl_gqa_adapter.per_thread import PerThread
from trl_gqa_adapter.tuner import backward, extra_modules
from trl_gqa_adapter.tuner.extra_modules import Extra, keeping_requires_grad
from trl_gqa_adapter.tuner.pinned import PinnedModules
from trl_gqa_adapter.tuner.plan import Plan

if TYPE_CHECKING:
    from trl_gqa_adapter.stacking.lower_adapters import LowerAdapter

ATTRIBUTE = "adaption_record"
BELOW = "_below"  # ends a covered adapter's name in the model: PEFT and TRL pick an adapter's parameters by name


class Holder(Enum):
    """What switches and saves the adapters of a record."""

    PEFT_MODEL = auto()
    TRANSFORMERS = auto()  # its own adapter methods, on a plain model
    STACK = auto()  # nothing: another method has been stacked on top, and they are a piece of its base
    REMOVED = auto()


@dataclass
class Adapter:
    name: str
    plan: Plan
    parts: list[Part]  # in the order of `plan.parts`
    extras: list[Extra] = field(default_factory=list)  # those that hold a copy or rows for it
    # The state-dict keys of each extra's copy, noted before FSDP1 can make asking for them a collective call.
    copied_names: dict[Extra, list[str]] = field(default_factory=dict)
    is_continued: bool = False  # whether TRL's `gqa_adapter` key went on from a saved one

    def planned_parts(self) -> list[tuple[PartPlan, Part]]:
        return list(zip(self.plan.parts, self.parts, strict=True))

    def parameters(self) -> list[nn.Parameter]:
        extras = (p for extra in self.extras for p in extra_modules.adapter_parameters(extra, self.name))
        return [*(parameter for part in self.parts for parameter in part.parameters()), *extras]

    def requires_grad_(self, requires_grad: bool) -> None:
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)


class Record:
    """It is kept on the decoder, so it is copied and pickled along with the model."""

    def __init__(self, model: nn.Module, decoder: Decoder, holder: Holder) -> None:
        self.decoder, self.holder = decoder, holder
        self.adapters: dict[str, Adapter] = {}
        self.layers: dict[tuple[nn.Module, str], AdaptionLayer] = {}  # by host and slot
        self.row_names: RowNames = PerThread()
        self.attendance = Attendance(decoder)
        self.handles = [*backward.BackwardCut(decoder).attach(), *self.attendance.attach(bare_model(model))]
        self.frozen = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
        self.pinned = PinnedModules()
        self.below: dict[str, LowerAdapter] = {}  # described when a stage begins, while their values can be read
        model.requires_grad_(False)
        vars(decoder.owner)[ATTRIBUTE] = self

    @property
    def is_covered(self) -> bool:
        return self.holder is Holder.STACK

    @property
    def is_in_place(self) -> bool:
        return self.holder is Holder.TRANSFORMERS

    @property
    def is_in_a_peft_model(self) -> bool:
        return self.holder is Holder.PEFT_MODEL

    @property
    def active(self) -> list[str]:
        """Read off the layers, since PEFT's functions can switch those directly."""
        names = next((layer._active_adapter for layer in self.layers.values()), [])
        return list(names)

    @property
    def enabled(self) -> bool:
        return not any(layer._disable_adapters for layer in self.layers.values())

    @property
    def extras(self) -> list[Extra]:
        return list(dict.fromkeys(extra for adapter in self.adapters.values() for extra in adapter.extras))

    @property
    def part_plans(self) -> list[PartPlan]:
        return [part for adapter in self.adapters.values() for part in adapter.plan.parts]

    def parameters(self) -> list[nn.Parameter]:
        return [parameter for adapter in self.adapters.values() for parameter in adapter.parameters()]

    def running_adapters(self) -> list[Adapter]:
        names = (name.removesuffix(BELOW) if self.is_covered else name for name in self.active if self.enabled)
        return [self.adapters[name] for name in names if name in self.adapters]

    def parts_in_order(self, adapters: list[Adapter]) -> list[tuple[PartPlan, Part]]:
        """On each host, in the order in which they apply: scales first, and then other kinds as they were added."""
        rank = {key: (key[1] != SLOT, position) for position, key in enumerate(self.layers)}
        pairs = [pair for adapter in adapters for pair in adapter.planned_parts()]
        return sorted(pairs, key=lambda pair: (pair[0].index, pair[0].path, rank[pair[0].host, pair[0].slot]))

    def running_parts(self) -> list[tuple[PartPlan, Part]]:
        return self.parts_in_order(self.running_adapters())

    def adapter(self, name: str) -> Adapter:
        if name not in self.adapters:
            raise AdapterError(f"No adapter is named {name!r}. The model has {list(self.adapters)}.")
        return self.adapters[name]

    def add(self, name: str, plan: Plan) -> None:
        """Add an adapter that is neither active nor trainable."""
        active, enabled = self.active, self.enabled
        self.adapters[name] = Adapter(name, plan, plan.build_parts())
        for each, part in self.adapters[name].planned_parts():
            if (each.host, each.slot) not in self.layers:
                layer = self.layers[each.host, each.slot] = attach_layer(each, self.row_names)
                self.attendance.expect(layer, each.host, each.index, each.path)
            self.layers[each.host, each.slot].adapters[name] = part
        self.switch(active, enabled)

    def add_with_extras(self, model: nn.Module, name: str, plan: Plan) -> None:
        """If the first adapter fails, the record goes too, and the model is as it was."""
        try:
            self.add(name, plan)
            with self.claiming_extras(model, name):
                extra_modules.wrap(model, plan.config, name)
        except BaseException:
            if not self.adapters:
                self.remove(model)
                self.unfreeze_base(model)
            raise

    @contextmanager
    def claiming_extras(self, model: nn.Module, name: str) -> Iterator[None]:
        """Record the extras in which the block makes an entry for this adapter. If it fails, delete the adapter."""
        others = _extras_holding(model, name)
        try:
            with keeping_requires_grad(model):
                yield
        except BaseException:
            if name in self.adapters:
                self.claim_extras(model, name, others)
                self.delete(model, name)
            raise
        self.claim_extras(model, name, others)

    def claim_extras(self, model: nn.Module, name: str, others: Collection[Extra] = ()) -> None:
        adapter = self.adapters[name]
        adapter.extras = [extra for extra in _extras_holding(model, name) if extra not in others]
        copies = (extra for extra in adapter.extras if extra_modules.token_layer(extra) is None)
        adapter.copied_names = {extra: list(extra.modules_to_save[name].state_dict()) for extra in copies}
        adapter.requires_grad_(False)
        self.switch(self.active, self.enabled)

    def switch(self, active: list[str], enabled: bool) -> None:
        """Choose what runs, and leave what trains as it is."""
        for layer in self.layers.values():
            layer._active_adapter, layer._disable_adapters = list(active), not enabled
        for extra in self.extras:
            with keeping_requires_grad(extra):
                extra_modules.point_at(extra, active, enabled)

    def delete(self, model: nn.Module, name: str) -> None:
        active, enabled, adapter = self.active, self.enabled, self.adapters.pop(name)
        for each in adapter.plan.parts:
            del self.layers[each.host, each.slot].adapters[name]
            if not self.layers[each.host, each.slot].adapters:
                self.attendance.forget(self.layers.pop((each.host, each.slot)))
                detach_layer(each)
        emptied = [extra for extra in adapter.extras if extra_modules.adapter_names(extra) == {name}]
        extra_modules.replace_modules(model, {extra: extra_modules.original_module(extra) for extra in emptied})
        with keeping_requires_grad(model):
            for extra in adapter.extras:
                if extra not in emptied:
                    extra_modules.delete_from(extra, name)
        self.switch([each for each in active if each != name], enabled)

    def remove(self, model: nn.Module) -> None:
        """Take everything back, except that what was frozen stays so."""
        for name in list(self.adapters):
            self.delete(model, name)
        self.pinned.release(model)
        for handle in self.handles:
            handle.remove()
        backward.restore_checkpoint_functions(self.decoder)
        del vars(self.decoder.owner)[ATTRIBUTE]
        self.holder = Holder.REMOVED

    def unfreeze_base(self, model: nn.Module) -> None:
        frozen = set(self.frozen)
        for name, parameter in model.named_parameters():
            if name in frozen:
                parameter.requires_grad_(True)


def _extras_holding(model: nn.Module, name: str) -> list[Extra]:
    return [extra for extra in extra_modules.extras_in(model) if name in extra_modules.adapter_names(extra)]


def records_in(model: object) -> list[Record]:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return [vars(module)[ATTRIBUTE] for module in modules if ATTRIBUTE in vars(module)]


def record_of(model: object) -> Record | None:
    return next(iter(records_in(model)), None)


def check_name(name: str, taken: list[str]) -> None:
    if name in taken:
        raise AdapterError(f"The model already has an adapter named {name!r}.")
    if not name or "." in name or hasattr(nn.ModuleDict(), name):
        raise AdapterError(f"adapter_name cannot be {name!r}: it must be usable as a module's name.")
