"""Begins a stage over the adapters that a model has already, which become a piece of its base, and ends it."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from transformers import PreTrainedModel

from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.models.decoder import Decoder
from trl_gqa_adapter.parts.layer import AdaptionLayer, SwitchableLayer
from trl_gqa_adapter.stacking.lower_adapters import other_methods_in, own_adapters_in
from trl_gqa_adapter.stacking.training import check_before_training_pass
from trl_gqa_adapter.tuner.extra_modules import extras_in, other_methods_layers, saved_requires_grad
from trl_gqa_adapter.tuner.in_place import add_in_place, check_can_add
from trl_gqa_adapter.tuner.plan import Plan
from trl_gqa_adapter.tuner.record import BELOW, Holder, Record, record_of

TRANSFORMERS_STATE = ("peft_config", "_hf_peft_config_loaded")


def new_record(model: PreTrainedModel, decoder: Decoder, holder: Holder) -> Record:
    """For a model's first adapter of ours. In a PeftModel, that is stacked on any other method that the model runs."""
    record = Record(model, decoder, holder)
    record.handles.append(decoder.owner.register_forward_pre_hook(check_before_training_pass))
    if record.is_in_a_peft_model:  # under transformers' methods, other adapters take turns with ours
        record.below = {lower.name: lower for lower in other_methods_in(model)}
        record.pinned.pin(model, extras_in(model))
    return record


def add_beside_others(model: PreTrainedModel, plan: Plan, name: str, stays_active: list[str]) -> None:
    """On a plain transformers model, where adapters of all methods take turns."""
    check_can_add(model, plan, name)
    record = record_of(model) or new_record(model, plan.decoder, Holder.TRANSFORMERS)
    add_in_place(model, record, plan, name, stays_active)


@contextmanager
def covering(model: PreTrainedModel, record: Record) -> Iterator[None]:
    """Freeze the prompts and hide them from PEFT and transformers, for the stage that the block builds on them."""
    if record.is_covered:
        yield
        return
    if other_methods_layers(model):
        raise AdapterError(
            "This model holds an adaption prompt and an adapter of another method, and a third cannot be stacked on "
            "both. Merge or delete one of them first."
        )
    holder, below = record.holder, record.below
    attributes = {name: vars(model).pop(name) for name in TRANSFORMERS_STATE if name in vars(model)}
    restore_requires_grad = saved_requires_grad(record.parameters())
    record.below = {lower.name: lower for lower in own_adapters_in(model, record)}
    record.holder = Holder.STACK
    for adapter in record.adapters.values():
        adapter.requires_grad_(False)
    record.pinned.pin(model, record.extras)
    _rename(record, {name: name + BELOW for name in record.adapters}, AdaptionLayer)
    try:
        yield
    except BaseException:
        uncover(model, record)
        record.holder, record.below = holder, below
        for name in TRANSFORMERS_STATE:
            del vars(model)[name]
        vars(model).update(attributes)
        restore_requires_grad()
        raise


def uncover(model: PreTrainedModel, record: Record) -> None:
    """Hand the prompts to transformers' adapter methods, once the method on top is gone. They stay frozen."""
    record.pinned.release(model)
    _rename(record, {name + BELOW: name for name in record.adapters}, SwitchableLayer)
    record.holder, record.below = Holder.TRANSFORMERS, {}
    model.peft_config = {name: adapter.plan.config for name, adapter in record.adapters.items()}
    model._hf_peft_config_loaded = True


def _rename(record: Record, names: dict[str, str], layer_class: type[AdaptionLayer]) -> None:
    for layer in record.layers.values():
        layer.__class__ = layer_class
        layer.adapters = nn.ModuleDict({names[name]: part for name, part in layer.adapters.items()})
        layer._active_adapter = [names[name] for name in layer._active_adapter if name in names]
