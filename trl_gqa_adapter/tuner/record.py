"""The record of what adaption prompts have added to one model. Saving, switching and removing all go by it."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from torch import nn

from trl_gqa_adapter.attention.attendance import Attendance
from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.models.decoder import Decoder
from trl_gqa_adapter.models.history import bare_model
from trl_gqa_adapter.tuner import backward, extra_modules
from trl_gqa_adapter.tuner.extra_modules import Wrapper, keeping_requires_grad
from trl_gqa_adapter.tuner.layer import AdaptionLayer, attach_layer, detach_layer
from trl_gqa_adapter.tuner.lower_adapters import LowerAdapter, PinnedModules
from trl_gqa_adapter.tuner.part import Part, PartPlan
from trl_gqa_adapter.tuner.plan import Plan

ATTRIBUTE = "adaption_record"

# Who switches and saves the prompts: a PeftModel, transformers' own adapter methods, or nobody, because another
# method has been stacked on top and they are a piece of its base.
Manager = Literal["peft", "transformers", "nobody"]


@dataclass
class Adapter:
    name: str
    plan: Plan
    parts: list[Part]  # in the order of `plan.parts`
    wrappers: list[Wrapper] = field(default_factory=list)  # those that hold a copy or rows for it
    # The state-dict keys of each wrapper's copy, noted before FSDP1 can make asking for them a collective call.
    copied_names: dict[Wrapper, list[str]] = field(default_factory=dict)

    def parameters(self) -> list[nn.Parameter]:
        extras = (p for wrapper in self.wrappers for p in extra_modules.adapter_parameters(wrapper, self.name))
        return [*(parameter for part in self.parts for parameter in part.parameters()), *extras]

    def requires_grad_(self, requires_grad: bool) -> None:
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)


class Record:
    """It is kept on the decoder, so it is copied and pickled along with the model."""

    def __init__(self, model: nn.Module, decoder: Decoder, manager: Manager) -> None:
        self.decoder, self.manager = decoder, manager
        self.adapters: dict[str, Adapter] = {}
        self.layers: dict[nn.Module, AdaptionLayer] = {}  # by host
        self.attendance = Attendance(decoder)
        self.handles = [*backward.attach(decoder), *self.attendance.attach(bare_model(model))]
        self.frozen = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
        self.pinned = PinnedModules()
        self.below: dict[str, LowerAdapter] = {}  # described when a stage begins, while their values can be read
        model.requires_grad_(False)
        vars(decoder.owner)[ATTRIBUTE] = self

    @property
    def active(self) -> list[str]:
        """Read off the layers, since PEFT's functions can switch those directly."""
        names = next((layer._active_adapter for layer in self.layers.values()), [])
        return list(names)

    @property
    def enabled(self) -> bool:
        return not any(layer._disable_adapters for layer in self.layers.values())

    @property
    def wrappers(self) -> list[Wrapper]:
        return list(dict.fromkeys(wrapper for adapter in self.adapters.values() for wrapper in adapter.wrappers))

    @property
    def part_plans(self) -> list[PartPlan]:
        return [part for adapter in self.adapters.values() for part in adapter.plan.parts]

    def running_parts(self) -> list[tuple[PartPlan, Part]]:
        """Those of one host come in the order in which they apply."""
        plans = {
            part: plan
            for each in self.adapters.values()
            for plan, part in zip(each.plan.parts, each.parts, strict=True)
        }
        running = [(plans[part], part) for layer in self.layers.values() for part in layer.active_parts()]
        return sorted(running, key=lambda pair: (pair[0].index, pair[0].path))

    def adapter(self, name: str) -> Adapter:
        if name not in self.adapters:
            raise AdapterError(f"No adapter is named {name!r}. The model has {list(self.adapters)}.")
        return self.adapters[name]

    def add(self, name: str, plan: Plan, parts: list[Part]) -> None:
        """Add an adapter that is neither active nor trainable."""
        active, enabled = self.active, self.enabled
        for part_plan, part in zip(plan.parts, parts, strict=True):
            if part_plan.host not in self.layers:
                layer = self.layers[part_plan.host] = attach_layer(part_plan)
                self.attendance.expect(part_plan.host, layer, part_plan.index, part_plan.path)
            self.layers[part_plan.host].adapters[name] = part
        self.adapters[name] = Adapter(name, plan, parts)
        self.switch(active, enabled)

    @contextmanager
    def claiming_wrappers(self, model: nn.Module, name: str) -> Iterator[None]:
        """Record the wrappers in which the block makes an entry for this adapter. If it fails, delete the adapter."""
        others = _wrappers_holding(model, name)
        try:
            with keeping_requires_grad(model):
                yield
        except BaseException:
            if name in self.adapters:
                self.claim_wrappers(model, name, others)
                self.delete(model, name)
            raise
        self.claim_wrappers(model, name, others)

    def claim_wrappers(self, model: nn.Module, name: str, others: Collection[Wrapper] = ()) -> None:
        adapter = self.adapters[name]
        adapter.wrappers = [wrapper for wrapper in _wrappers_holding(model, name) if wrapper not in others]
        copies = (wrapper for wrapper in adapter.wrappers if extra_modules.token_layer(wrapper) is None)
        adapter.copied_names = {wrapper: list(wrapper.modules_to_save[name].state_dict()) for wrapper in copies}
        adapter.requires_grad_(False)
        self.switch(self.active, self.enabled)

    def switch(self, active: list[str], enabled: bool) -> None:
        """Choose what runs, and leave what trains as it is."""
        for layer in self.layers.values():
            layer._active_adapter, layer._disable_adapters = list(active), not enabled
        for wrapper in self.wrappers:
            with keeping_requires_grad(wrapper):
                extra_modules.point_at(wrapper, active, enabled)

    def delete(self, model: nn.Module, name: str) -> None:
        active, enabled, adapter = self.active, self.enabled, self.adapters.pop(name)
        for host in (part.host for part in adapter.plan.parts):
            del self.layers[host].adapters[name]
            if not self.layers[host].adapters:
                detach_layer(host, self.layers.pop(host))
                self.attendance.forget(host)
        emptied = [wrapper for wrapper in adapter.wrappers if extra_modules.adapter_names(wrapper) == {name}]
        extra_modules.replace_modules(model, {wrapper: extra_modules.original_module(wrapper) for wrapper in emptied})
        with keeping_requires_grad(model):
            for wrapper in adapter.wrappers:
                if wrapper not in emptied:
                    extra_modules.delete_from(wrapper, name)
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
        self.manager = "nobody"

    def unfreeze_base(self, model: nn.Module) -> None:
        frozen = set(self.frozen)
        for name, parameter in model.named_parameters():
            if name in frozen:
                parameter.requires_grad_(True)

    @contextmanager
    def removed_on_failure(self, model: nn.Module) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if not self.adapters:
                self.remove(model)
                self.unfreeze_base(model)
            raise


def _wrappers_holding(model: nn.Module, name: str) -> list[Wrapper]:
    return [wrapper for wrapper in extra_modules.wrappers_in(model) if name in extra_modules.adapter_names(wrapper)]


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
