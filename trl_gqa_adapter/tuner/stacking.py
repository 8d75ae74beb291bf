"""An adaption prompt over another PEFT method, or under one. Only the top stage trains, switches and is saved."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from trl_gqa_adapter.compat import is_compiling
from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.models.decoder import Decoder
from trl_gqa_adapter.models.history import bare_model, location_of
from trl_gqa_adapter.tuner.config import PeftConfig, is_prompt_config
from trl_gqa_adapter.tuner.extra_modules import adapter_parameters, other_methods_layers, wrappers_in
from trl_gqa_adapter.tuner.layer import AdaptionLayer, SwitchableLayer, as_names
from trl_gqa_adapter.tuner.lower_adapters import LowerAdapter, fingerprints
from trl_gqa_adapter.tuner.record import ATTRIBUTE, Manager, Record, record_of, records_in

PEFT_MODELS = (peft.PeftModel, getattr(peft, "PeftMixedModel", peft.PeftModel))
TRANSFORMERS_STATE = ("peft_config", "_hf_peft_config_loaded")
BELOW = "_below"  # ends a covered prompt's name in the model: PEFT and TRL pick an adapter's parameters by name


def adapters_below(model: nn.Module, config: PeftConfig) -> list[LowerAdapter]:
    """What runs in the model that an adapter with this config would be stacked on."""
    if is_prompt_config(config):
        return _other_methods(model)
    found: list[LowerAdapter] = []
    for record in records_in(model):
        found += record.below.values() if record.manager == "nobody" else _prompts(model, record)
    return found


def active_configs(model: nn.Module) -> dict[str, PeftConfig]:
    """Those of the top stage, by name."""
    top: Any = next(iter(_peft_models(model)), bare_model(model))
    if isinstance(top, PEFT_MODELS):
        names = vars(top.base_model).get("active_adapter", top.active_adapter)  # only the tuner can name several
    else:
        names = next((each.active_adapter for each in top.modules() if isinstance(each, BaseTunerLayer)), [])
    configs = getattr(top, "peft_config", {})
    return {name: configs[name] for name in as_names(names) if name in configs}


def configs_below(model: nn.Module) -> list[PeftConfig]:
    """Those of the running adapters that the top stage is stacked on."""
    if (record := record_of(model)) is None:
        return []
    if record.manager == "nobody":
        return [record.adapters[name].plan.config for name in record.below]
    configs = getattr([bare_model(model), *_peft_models(model)[1:]][-1], "peft_config", {})
    return [configs[name] for name in record.below if name in configs]


def _peft_models(model: nn.Module) -> list[nn.Module]:
    return [each for each in model.modules() if isinstance(each, PEFT_MODELS)]


def _source(model: nn.Module, config: object) -> str | None:
    location = location_of(model, config)
    return None if location is None else str(location)


def check_adapters_below(model: nn.Module, config: PeftConfig, wanted: list[LowerAdapter]) -> None:
    found = adapters_below(model, config) if wanted else []
    for lower in wanted:
        if not any(map(lower.matches, found)):
            has = f"runs {' and '.join(map(str, found))}, with other values" if found else "does not run it"
            raise AdapterError(
                f"This adapter was trained over {lower}, but the model {has}. Load that one first, and then this one "
                "with PeftModel.from_pretrained(model, ...). docs/stacking.md covers a base that has it merged in."
            )


def _prompts(model: nn.Module, record: Record) -> list[LowerAdapter]:
    running = [record.adapters[name] for name in record.active if name in record.adapters and record.enabled]
    found = []
    for adapter in running:
        values = (value * part.scale(name) for part in adapter.parts for name, value in part.named_parameters())
        found.append(
            LowerAdapter("ADAPTION_PROMPT", adapter.name, _source(model, adapter.plan.config), fingerprints(values))
        )
    return found


def _other_methods(model: nn.Module) -> list[LowerAdapter]:
    configs, record = getattr(model, "peft_config", {}), record_of(model)
    running: dict[str, list[nn.Parameter]] = {}
    for layer in other_methods_layers(model):
        for name in () if layer.disable_adapters else layer.active_adapters:
            if parameters := adapter_parameters(layer, name):
                running.setdefault(name, []).extend(parameters)
    if getattr(model, "_is_prompt_learning", False):  # it has no layers, and is saved in another form than it runs in
        running[str(model.active_adapter)] = []
    found = []
    for name, parameters in running.items():
        config, known = configs.get(name), record and record.below.get(name)
        peft_type = str(getattr(config.peft_type, "value", config.peft_type)) if config else "PEFT"
        found.append(known or LowerAdapter(peft_type, name, _source(model, config), fingerprints(parameters)))
    return found


@contextmanager
def covering(model: Any, record: Record) -> Iterator[None]:
    """Freeze the prompts and hide them from PEFT and transformers, for the stage that the block builds on them."""
    if record.manager == "nobody":
        yield
        return
    if other_methods_layers(model):
        raise AdapterError(
            "This model holds an adaption prompt and an adapter of another method, and a third cannot be stacked on "
            "both. Merge or delete one of them first."
        )
    manager, below = record.manager, record.below
    attributes = {name: vars(model).pop(name) for name in TRANSFORMERS_STATE if name in vars(model)}
    flags = [(p, p.requires_grad) for adapter in record.adapters.values() for p in adapter.parameters()]
    record.manager, record.below = "nobody", {lower.name: lower for lower in _prompts(model, record)}
    for adapter in record.adapters.values():
        adapter.requires_grad_(False)
    record.pinned.pin(model, record.wrappers)
    _rename(record, {name: name + BELOW for name in record.adapters}, AdaptionLayer)
    try:
        yield
    except BaseException:
        uncover(model, record)
        record.manager, record.below = manager, below
        for name in TRANSFORMERS_STATE:
            del vars(model)[name]
        vars(model).update(attributes)
        for parameter, requires_grad in flags:
            parameter.requires_grad_(requires_grad)
        raise


def uncover(model: Any, record: Record) -> None:
    """Hand the prompts to transformers' adapter methods, once the method on top is gone. They stay frozen."""
    record.pinned.release(model)
    _rename(record, {name + BELOW: name for name in record.adapters}, SwitchableLayer)
    record.manager, record.below = "transformers", {}
    model.peft_config = {name: adapter.plan.config for name, adapter in record.adapters.items()}
    model._hf_peft_config_loaded = True


def _rename(record: Record, names: dict[str, str], layer_class: type[AdaptionLayer]) -> None:
    for layer in record.layers.values():
        layer.__class__ = layer_class
        layer.adapters = nn.ModuleDict({names[name]: part for name, part in layer.adapters.items()})
        layer._active_adapter = [names[name] for name in layer._active_adapter if name in names]


def trains_other_methods(model: nn.Module) -> bool:
    holders = (getattr(layer, name) for layer in other_methods_layers(model) for name in layer.adapter_layer_names)
    return any(parameter.requires_grad for holder in holders for parameter in holder.parameters())


def check_one_method_trains(model: nn.Module, record: Record) -> None:
    trainable = (name for name, adapter in record.adapters.items() for p in adapter.parameters() if p.requires_grad)
    name = next(trainable, None)
    if name is not None and (record.manager == "nobody" or trains_other_methods(model)):
        raise AdapterError(
            f"The adaption prompt {name!r} is trainable together with an adapter of another method, and only one of "
            "them would be saved. Freeze one, and train them as two stages (docs/stacking.md)."
        )


def check_training_can_be_saved(model: nn.Module, saves_prompts_alone: bool) -> None:
    for record in records_in(model):
        check_one_method_trains(model, record)
    if saves_prompts_alone and trains_other_methods(model):
        raise AdapterError(
            "An adapter of another method is trainable inside this PeftModel, which saves only its adaption prompts. "
            "Freeze that adapter, or stack it on the prompt with get_peft_model (docs/stacking.md)."
        )


def check_before_training_pass(decoder_owner: nn.Module, args: object) -> None:
    """A hook, so that a training loop of the user's own is refused before its first step too."""
    if decoder_owner.training and torch.is_grad_enabled() and not is_compiling():
        check_one_method_trains(decoder_owner, vars(decoder_owner)[ATTRIBUTE])


def new_record(model: nn.Module, decoder: Decoder, manager: Manager) -> Record:
    record = Record(model, decoder, manager)
    record.handles.append(decoder.owner.register_forward_pre_hook(check_before_training_pass))
    if manager == "peft":  # under transformers' methods, other adapters are siblings that take turns with the prompts
        record.below = {lower.name: lower for lower in _other_methods(model)}
        record.pinned.pin(model, wrappers_in(model))
    return record
