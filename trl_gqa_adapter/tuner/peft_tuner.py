"""The tuner that a PeftModel gets for ADAPTION_PROMPT: one class of our own for every PEFT release."""

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, NoReturn

from peft.tuners.tuners_utils import BaseTuner
from torch import nn
from transformers import PreTrainedModel

from trl_gqa_adapter.compat import stock_ignores_inference_mode
from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.models.base_weights import compute_dtype
from trl_gqa_adapter.parts.layer import CANNOT_MERGE_FOR_A_WHILE, as_names
from trl_gqa_adapter.tuner.config import AdaptionPromptConfig
from trl_gqa_adapter.tuner.merging import merge
from trl_gqa_adapter.tuner.mixed_batch import using_row_names
from trl_gqa_adapter.tuner.pinned import PinnedModules
from trl_gqa_adapter.tuner.plan import Plan, make_plan
from trl_gqa_adapter.tuner.record import Record, check_name, record_of


class AdaptionPromptTuner(nn.Module):
    """Where PeftModel makes an adapter's extras itself, `patches.peft.adapters` adds them to the record."""

    def __init__(self, model: PreTrainedModel, record: Record, adapter_name: str, plan: Plan) -> None:
        """Takes a new, empty record."""
        super().__init__()
        self.model, self._record = model, record
        self.peft_config = {adapter_name: plan.config}
        self.active_adapter: str | list[str] = adapter_name
        record.add_with_extras(model, adapter_name, plan)
        record.switch([adapter_name], enabled=True)
        # Stock PEFT takes an inactive prompt out of the model, and later puts it back with its flags as they were.
        self._flags_while_inactive: dict[str, list[bool]] = {}
        self.set_trainable(adapter_name)

    if not TYPE_CHECKING:  # or mypy would accept any name

        def __getattr__(self, name: str) -> object:
            try:
                return super().__getattr__(name)
            except AttributeError:
                if name == "model":  # not set yet while unpickling
                    raise
                return getattr(self.model, name)

    def forward(self, *args: object, **kwargs: object) -> object:
        return self.model(*args, **kwargs)  # looked up on each call: TRL replaces the model's forward later

    @property
    def active_adapters(self) -> list[str]:
        return as_names(self.active_adapter)

    def own_record(self) -> Record:
        if not self._record.is_in_a_peft_model:
            raise AdapterError(
                "This PeftModel no longer has its prompts: they were unloaded, or another adapter was stacked on them. "
                "Use the PeftModel that was made last, or the model that unload() returned."
            )
        return self._record

    def plan_adapter(self, adapter_name: str, config: AdaptionPromptConfig) -> Plan:
        check_name(adapter_name, list(self.own_record().adapters))
        return make_plan(self.model, config)

    def add_adapter(self, adapter_name: str, config: AdaptionPromptConfig) -> None:
        plan = self.plan_adapter(adapter_name, config)
        self.own_record().add(adapter_name, plan)
        self.peft_config[adapter_name] = plan.config

    def set_trainable(self, adapter_name: str, is_trainable: bool | None = None) -> None:
        """Decide whether a new adapter trains when it is active. Without an answer, its config decides."""
        adapter = self.own_record().adapter(adapter_name)
        if is_trainable is None:
            is_trainable = not adapter.plan.config.inference_mode
            is_trainable |= adapter.plan.is_plain and stock_ignores_inference_mode()
        is_active = adapter_name in self.active_adapters
        adapter.requires_grad_(is_trainable and is_active)
        if adapter.plan.is_plain and not is_active:
            self._flags_while_inactive[adapter_name] = [is_trainable] * len(adapter.parameters())

    def set_adapter(self, adapter_name: str | list[str], inference_mode: bool = False) -> None:
        record, names, before = self.own_record(), as_names(adapter_name), self.active_adapters
        for name in names:
            record.adapter(name)
        self.active_adapter = adapter_name
        record.switch(names, record.enabled)
        for name, adapter in record.adapters.items():
            trains = name in names and not inference_mode
            if adapter.plan.is_plain and name in before and name not in names:
                self._flags_while_inactive[name] = [parameter.requires_grad for parameter in adapter.parameters()]
            if not (adapter.plan.is_plain and trains):
                adapter.requires_grad_(trains)
            elif name in self._flags_while_inactive:
                for parameter, flag in zip(adapter.parameters(), self._flags_while_inactive.pop(name), strict=True):
                    parameter.requires_grad_(flag)

    def set_requires_grad(self, adapter_names: str | list[str], requires_grad: bool = True) -> None:
        for adapter in [self.own_record().adapter(name) for name in as_names(adapter_names)]:
            adapter.requires_grad_(requires_grad)
            if adapter.name in self._flags_while_inactive:
                self._flags_while_inactive[adapter.name] = [requires_grad] * len(adapter.parameters())

    def enable_adapter_layers(self) -> None:
        self.own_record().switch(self.active_adapters, enabled=True)

    def disable_adapter_layers(self) -> None:
        self.own_record().switch(self.active_adapters, enabled=False)

    def delete_adapter(self, adapter_name: str) -> None:
        record = self.own_record()
        record.adapter(adapter_name)
        if adapter_name in self.active_adapters:
            still_active = [name for name in self.active_adapters if name != adapter_name]
            names = still_active or [name for name in record.adapters if name != adapter_name][:1]
            heirs = (record.adapter(name).plan for name in names)
            self.set_adapter(names, all(plan.config.inference_mode and not plan.is_plain for plan in heirs))
        record.delete(self.model, adapter_name)
        del self.peft_config[adapter_name]
        self._flags_while_inactive.pop(adapter_name, None)

    def unload(self) -> PreTrainedModel:
        """Give back the model as it was before the first adapter was added."""
        record = self.own_record()
        record.remove(self.model)
        record.unfreeze_base(self.model)
        return self.model

    def merge_and_unload(
        self, progressbar: bool = False, safe_merge: bool = False, adapter_names: list[str] | None = None
    ) -> PreTrainedModel:
        """Write the active adapters, or the named ones, into the base. It stays frozen, as it does after LoRA's."""
        record, names = self.own_record(), self.active_adapters if adapter_names is None else adapter_names
        merge(self.model, record, names)  # with or without `safe_merge`, it checks
        self.set_adapter(names, inference_mode=True)
        self.enable_adapter_layers()
        PinnedModules().pin(self.model, record.extras)  # and never release them
        record.remove(self.model)
        return self.model

    def merge_adapter(self, *args: object, **kwargs: object) -> NoReturn:
        raise AdapterError(CANNOT_MERGE_FOR_A_WHILE)

    unmerge_adapter = merge_adapter

    def add_weighted_adapter(self, *args: object, **kwargs: object) -> NoReturn:
        raise AdapterError(
            "Adaption prompts cannot be averaged: a mean of two prompts does not give the mean of their effects. To "
            "run several at once, call model.base_model.set_adapter() with a list of names."
        )

    # PeftModel calls the three methods below.

    def _cast_adapter_dtype(self, adapter_name: str, autocast_adapter_dtype: bool = True) -> None:
        if not autocast_adapter_dtype:
            for part in self.own_record().adapter(adapter_name).parts:
                part.lower_precision(compute_dtype(self.model))

    def _temporarily_active(self, adapter_name: str) -> AbstractContextManager[None]:
        return nullcontext()  # inactive adapters stay in the model, so there is nothing to swap in

    def _enable_peft_forward_hooks(self, *args: object, **kwargs: object) -> AbstractContextManager[None]:
        if (names := kwargs.get("adapter_names")) is None or not self._record.enabled:
            return nullcontext()
        inputs = (*args[:1], *map(kwargs.get, ("inputs", "input_ids", "inputs_embeds")))
        return using_row_names(self.own_record(), names, inputs)


BaseTuner.register(AdaptionPromptTuner)  # its interface holds across releases, while what a subclass must supply varies


def check_has_no_prompts(model: nn.Module) -> None:
    if record_of(model) is not None:
        raise AdapterError("This model already has an adaption prompt. Use add_adapter(), or unload() it first.")


def tuner_of(peft_model: object) -> AdaptionPromptTuner | None:
    tuner = peft_model._modules.get("base_model") if isinstance(peft_model, nn.Module) else None
    return tuner if isinstance(tuner, AdaptionPromptTuner) else None


def inner_model(model: nn.Module) -> nn.Module:
    """What our adapters were added to: the model inside their PeftModel, or else the model itself."""
    tuner = tuner_of(model)
    return model if tuner is None else tuner.model
