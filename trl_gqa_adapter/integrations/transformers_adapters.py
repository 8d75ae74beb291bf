"""Wrappers of a plain transformers model's adapter methods, so that `active_adapters()` names exactly what runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from trl_gqa_adapter.compat import clean_loading_report, named_arguments, parameter_names
from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.integrations import trl_adapters
from trl_gqa_adapter.integrations.peft_config import ConfigRead, on_config_read
from trl_gqa_adapter.integrations.peft_functions import checked_names_below
from trl_gqa_adapter.integrations.saving import has_own_adapters, recording_origins, save_tokenizer
from trl_gqa_adapter.models.history import note_load
from trl_gqa_adapter.storage.checks import check_tensors
from trl_gqa_adapter.storage.state_dicts import load_tensors, resize_embeddings, saved_vocabulary_size
from trl_gqa_adapter.storage.tensor_file import read_tensors
from trl_gqa_adapter.tuner.config import AdaptionPromptConfig, is_prompt_config
from trl_gqa_adapter.tuner.in_place import activate, add_in_place, delete_in_place, plan_in_place, train_only
from trl_gqa_adapter.tuner.layer import as_names
from trl_gqa_adapter.tuner.record import Record, record_of
from trl_gqa_adapter.tuner.stacking import active_configs
from trl_gqa_adapter.tuner.stock import runs_on_stock_peft


class PromptFound(BaseException):
    """Leaves transformers' loader, which is about to refuse the adapter and has changed nothing so far."""

    def __init__(self, read: ConfigRead) -> None:
        self.read = read


def load_adapter(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """`from_pretrained(adapter_folder)` and `pipeline` call this too."""
    result = _load_adapter(original, model, *args, **kwargs)
    named = named_arguments(["peft_model_id", "adapter_name"], args, kwargs)
    config = getattr(model, "peft_config", {}).get(named.get("adapter_name") or "default")
    if config is not None and named.get("peft_model_id"):
        note_load(model, config, named["peft_model_id"], {**named, **(named.get("adapter_kwargs") or {})})
    return result


def _load_adapter(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    def is_ours(config: object) -> bool:
        return is_prompt_config(config) and not runs_on_stock_peft(model)

    def leave_if_ours(read: ConfigRead) -> None:
        if is_ours(read.config):
            raise PromptFound(read)

    trl_adapters.point_at_tokenizer(model, str(named_arguments(["peft_model_id"], args, kwargs).get("peft_model_id")))
    found = None
    if not any(map(is_ours, (*args, *kwargs.values()))):
        try:
            with on_config_read(leave_if_ours):
                return original(model, *args, **kwargs)
        except PromptFound as stop:
            found = stop.read
    named = named_arguments(("peft_model_id", "adapter_name", *parameter_names(original)[3:]), args, kwargs)
    options = {**named, **(named.get("adapter_kwargs") or {})}
    if found is None:
        found = ConfigRead(next(filter(is_ours, (*args, *kwargs.values()))), named.get("peft_model_id") or "", options)
    assert is_prompt_config(found.config)
    _load_prompt(model, found.config, found.source, {**options, **found.options})
    return clean_loading_report()


def _load_prompt(model: Any, config: AdaptionPromptConfig, source: str, options: dict[str, Any]) -> None:
    name, stays_active = options.get("adapter_name") or "default", checked_names_below(model, config)
    plan = plan_in_place(model, config, name)
    plan.config.inference_mode = not options.get("is_trainable")
    tensors = options.get("adapter_state_dict") or (read_tensors(source, options) if source else {})
    load_config = options.get("load_config")
    skips_sizes = options.get("ignore_mismatched_sizes") or getattr(load_config, "ignore_mismatched_sizes", False)
    if source in trl_adapters.bases:
        resize_embeddings(model, saved_vocabulary_size(model, tensors))
        trl_adapters.already_read[model] = {trl_adapters.Request(source, options.get("revision")): tensors}
    checked = check_tensors(model, plan, tensors, skips_sizes)
    record = add_in_place(model, plan, name, stays_active, will_be_overwritten=True)
    model._hf_peft_config_loaded = True
    try:
        load_tensors(model, record.adapter(name), checked)
    except BaseException:
        _delete(model, record, name, None)
        raise
    if plan.config.inference_mode:
        model.eval()


def add_adapter(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    named = named_arguments(["adapter_config", "adapter_name"], args, kwargs)
    if is_prompt_config(config := named.get("adapter_config")) and not runs_on_stock_peft(model):
        plan_in_place(model, config, named.get("adapter_name") or "default")  # the original first marks the model
    return original(model, *args, **kwargs)


def set_adapter(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if (record := _own_record(model)) is None:
        with _leaving_a_peft_models_prompts(model):
            return original(model, *args, **kwargs)
    names = _known_names(model, named_arguments(["adapter_name"], args, kwargs)["adapter_name"])
    activate(model, record, names)
    return train_only(model, record, names)


def enable_adapters(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    return _set_enabled(True, original, model, *args, **kwargs)


def disable_adapters(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    return _set_enabled(False, original, model, *args, **kwargs)


def _set_enabled(enabled: bool, original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if (record := _own_record(model)) is not None:
        return activate(model, record, record.active, enabled)
    with _leaving_a_peft_models_prompts(model):
        return original(model, *args, **kwargs)


def delete_adapter(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if _own_record(model) is None:
        with _leaving_a_peft_models_prompts(model):
            return original(model, *args, **kwargs)
    for name in _known_names(model, named_arguments(["adapter_names"], args, kwargs)["adapter_names"]):
        if (record := _own_record(model)) is None:
            original(model, name)
        else:
            _delete(model, record, name, original)
    return None


def _delete(model: Any, record: Record, name: str, delete_other: Callable[..., Any] | None) -> None:
    """Left to themselves, the layers of each method would choose a different adapter to go on with."""
    active, enabled = [each for each in record.active if each != name], record.enabled
    if not active:
        active = [each for each in model.peft_config if each != name][:1]
        train_only(model, record, [each for each in active if not model.peft_config[each].inference_mode])
    activate(model, record, active)
    if name in record.adapters or delete_other is None:
        delete_in_place(model, record, name)
    else:
        delete_other(model, name)
        activate(model, record, active, enabled)


def save_pretrained(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if (record := record_of(model)) is not None and record.manager == "nobody":
        raise AdapterError(
            "This model runs an adaption prompt that another adapter was stacked on. A prompt cannot be merged, so the "
            "saved model would load without it. Save the upper adapter from its PeftModel, and before merging it."
        )
    if not getattr(model, "_hf_peft_config_loaded", False) or not has_own_adapters(model):
        return original(model, *args, **kwargs)
    named, configs = named_arguments(["save_directory", "is_main_process"], args, kwargs), active_configs(model)
    with recording_origins(model, configs):
        result = original(model, *args, **kwargs)
    if named.get("is_main_process", True):
        save_tokenizer(model, next(iter(configs.values())), named["save_directory"])
    return result


def _own_record(model: Any) -> Record | None:
    record = record_of(model)
    return record if record and record.manager == "transformers" and model._hf_peft_config_loaded else None


def _known_names(model: Any, names: str | list[str]) -> list[str]:
    if unknown := [name for name in as_names(names) if name not in model.peft_config]:
        raise AdapterError(f"No adapter is named {unknown[0]!r}. The model has {list(model.peft_config)}.")
    return as_names(names)


@contextmanager
def _leaving_a_peft_models_prompts(model: Any) -> Iterator[None]:
    """The call is for the adapters below them, but transformers would switch every layer that it finds."""
    record = record_of(model)
    if record is None or record.manager != "peft":
        yield
        return
    active, enabled = record.active, record.enabled
    flags = [(p, p.requires_grad) for adapter in record.adapters.values() for p in adapter.parameters()]
    try:
        yield
    finally:
        record.switch(active, enabled)
        for parameter, requires_grad in flags:
            parameter.requires_grad_(requires_grad)
