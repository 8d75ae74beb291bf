"""Wrappers of a plain transformers model's adapter methods, so that `active_adapters()` names exactly what runs."""

from contextlib import ExitStack

from transformers import PreTrainedModel

from trl_gqa_adapter.compat import clean_loading_report, named_arguments, parameter_names
from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.models.history import note_load
from trl_gqa_adapter.models.locations import Location
from trl_gqa_adapter.parts.layer import as_names
from trl_gqa_adapter.patches.call import Call
from trl_gqa_adapter.patches.peft.adapters import names_below
from trl_gqa_adapter.patches.trl.continuing import AdapterPath, prepare_base
from trl_gqa_adapter.stacking.covering import add_beside_others
from trl_gqa_adapter.storage.loading import Saved, load_adapter, read_own_config
from trl_gqa_adapter.tuner.config import PeftConfig, is_prompt_config
from trl_gqa_adapter.tuner.extra_modules import saved_requires_grad
from trl_gqa_adapter.tuner.in_place import activate, check_can_add, delete_in_place, train_only
from trl_gqa_adapter.tuner.plan import Plan, make_plan
from trl_gqa_adapter.tuner.record import Record, record_of
from trl_gqa_adapter.tuner.stock import runs_on_stock_peft


def load_in_place(
    call: Call, model: PreTrainedModel, peft_model_id: str | None = None, adapter_name: str | None = None
) -> object:
    """`load_adapter`, which `from_pretrained(adapter_folder)` and `pipeline` call too."""
    # The parameters after the name differ between releases, and from transformers 5 some come in a `load_config`.
    given = named_arguments(parameter_names(call.original)[3:], call.args[3:], call.kwargs)
    of_the_base = vars(given["load_config"]) if given.get("load_config") else {}
    options = {
        **of_the_base,
        **(of_the_base.get("download_kwargs") or {}),
        **given,
        **(given.get("adapter_kwargs") or {}),
    }
    name, location = adapter_name or "default", Location.of_call(peft_model_id, options) if peft_model_id else None
    config = options.get("peft_config") or (read_own_config(location) if location else None)
    if isinstance(peft_model_id, AdapterPath) and location is not None:
        prepare_base(model, peft_model_id, location, config)
    if not is_prompt_config(config) or runs_on_stock_peft(model):
        result = call()
        if location is not None and name in getattr(model, "peft_config", {}):
            note_load(model, model.peft_config[name], location)
        return result

    def build(plan: Plan, if_it_fails: ExitStack) -> None:
        plan.config.inference_mode = not options.get("is_trainable")
        add_beside_others(model, plan, name, names_below(model, plan.config))
        model._hf_peft_config_loaded = True
        if_it_fails.callback(_delete, model, name, None)

    saved = Saved(location, config, options.get("adapter_state_dict"))
    load_adapter(model, name, saved, build, bool(options.get("ignore_mismatched_sizes")))
    if not options.get("is_trainable"):
        model.eval()
    return clean_loading_report()


def add_adapter(
    call: Call, model: PreTrainedModel, adapter_config: PeftConfig, adapter_name: str | None = None
) -> object:
    if is_prompt_config(adapter_config) and not runs_on_stock_peft(model):
        # Now, since transformers marks the model as having an adapter before it adds one.
        check_can_add(model, make_plan(model, adapter_config), adapter_name or "default")
    return call()


def set_adapter(call: Call, model: PreTrainedModel, adapter_name: str | list[str]) -> None:
    if (record := _own_record(model)) is None:
        return _for_the_adapters_below(call, model)
    names = _known_names(model, adapter_name)
    activate(model, record, names)
    return train_only(model, record, names)


def enable_adapters(call: Call, model: PreTrainedModel) -> None:
    record = _own_record(model)
    return _for_the_adapters_below(call, model) if record is None else activate(model, record, record.active, True)


def disable_adapters(call: Call, model: PreTrainedModel) -> None:
    record = _own_record(model)
    return _for_the_adapters_below(call, model) if record is None else activate(model, record, record.active, False)


def delete_adapter(call: Call, model: PreTrainedModel, adapter_names: str | list[str]) -> None:
    if _own_record(model) is None:
        return _for_the_adapters_below(call, model)
    for name in _known_names(model, adapter_names):
        _delete(model, name, call)
    return None


def _delete(model: PreTrainedModel, name: str, delete_other: Call | None) -> None:
    """Left to themselves, the layers of each method would choose a different adapter to go on with."""
    if (record := _own_record(model)) is None:  # the last of ours has just gone
        assert delete_other is not None
        delete_other(adapter_names=name)
        return
    active, enabled = [each for each in record.active if each != name], record.enabled
    if not active:
        active = [each for each in model.peft_config if each != name][:1]
        train_only(model, record, [each for each in active if not model.peft_config[each].inference_mode])
    activate(model, record, active)
    if name in record.adapters or delete_other is None:
        delete_in_place(model, record, name)
    else:
        delete_other(adapter_names=name)
        activate(model, record, active, enabled)


def _own_record(model: PreTrainedModel) -> Record | None:
    record = record_of(model)
    return record if record and record.is_in_place and model._hf_peft_config_loaded else None


def _known_names(model: PreTrainedModel, names: str | list[str]) -> list[str]:
    if unknown := [name for name in as_names(names) if name not in model.peft_config]:
        raise AdapterError(f"No adapter is named {unknown[0]!r}. The model has {list(model.peft_config)}.")
    return as_names(names)


def _for_the_adapters_below(call: Call, model: PreTrainedModel) -> None:
    """Leaves our adapters alone if a PeftModel holds them. transformers would switch every layer that it finds."""
    with ExitStack() as afterwards:
        if (record := record_of(model)) is not None and record.is_in_a_peft_model:
            afterwards.callback(saved_requires_grad(record.parameters()))
            afterwards.callback(record.switch, record.active, record.enabled)
        call()
