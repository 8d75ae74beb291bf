"""Wrappers of PEFT's loaders. A prompt's files are read once, and checked before the model is touched."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import peft
from torch import Tensor, nn

from trl_gqa_adapter.compat import named_arguments
from trl_gqa_adapter.context import setting
from trl_gqa_adapter.integrations.peft_config import on_config_read, without_class
from trl_gqa_adapter.integrations.peft_functions import checked_names_below
from trl_gqa_adapter.models.history import note_load
from trl_gqa_adapter.storage.checks import check_tensors
from trl_gqa_adapter.storage.config_file import has_stacked_note, involves_prompts
from trl_gqa_adapter.storage.tensor_file import hub_options, read_tensors
from trl_gqa_adapter.tuner.config import PeftConfig, is_prompt_config
from trl_gqa_adapter.tuner.peft_tuner import check_has_no_prompts, is_loading, tuner_of
from trl_gqa_adapter.tuner.plan import Plan, make_plan
from trl_gqa_adapter.tuner.stock import runs_on_stock_peft


@dataclass
class Load:
    """A call of `from_pretrained` or `load_adapter` that is in progress."""

    tensors: dict[str, Tensor] | None = None  # if we have read them


_load: ContextVar[Load | None] = ContextVar("load", default=None)


def from_pretrained(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    names = ["model", "model_id", "adapter_name", "is_trainable", "config"]
    named, load = named_arguments(names, without_class(args), kwargs), Load()

    def prepare(config: PeftConfig) -> None:
        base = named["model"]
        checked_names_below(base, config)
        if is_prompt_config(config) and not runs_on_stock_peft(base) and load.tensors is None:
            check_has_no_prompts(base)
            until_loaded.enter_context(_checked_files(base, make_plan(base, config), named, load))

    with setting(_load, load), on_config_read(lambda read: prepare(read.config)), ExitStack() as until_loaded:
        if involves_prompts(named.get("config")):
            prepare(named["config"])
        model = original(*args, **kwargs)
    _settle_training(model, named)
    return model


def auto_from_pretrained(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The Auto classes pass `is_trainable=False` on, even if their caller did not."""
    model = original(*args, **kwargs)
    names = ["pretrained_model_name_or_path", "adapter_name", "is_trainable"]
    _settle_training(model, named_arguments(names, without_class(args), kwargs))
    return model


def load_adapter(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    result = _load_adapter(original, model, *args, **kwargs)
    named = named_arguments(["model_id", "adapter_name"], args, kwargs)
    note_load(model, model.peft_config[named["adapter_name"]], named["model_id"], named)
    return result


def _load_adapter(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if _load.get() is not None:  # from_pretrained calls this, and has done the checks
        return original(model, *args, **kwargs)
    named = named_arguments(["model_id", "adapter_name", "is_trainable"], args, kwargs)
    tuner, source, name = tuner_of(model), named.get("model_id"), named.get("adapter_name")
    is_new = name not in model.peft_config
    if not is_new and isinstance(source, (str, os.PathLike)):
        check_stacked_folder(model, source, named)
    if tuner is None or source is None or name is None:
        return original(model, *args, **kwargs)
    if is_new:
        config = peft.PeftConfig.from_pretrained(os.fspath(source), **hub_options(named))
        if not is_prompt_config(config):
            return original(model, *args, **kwargs)  # which refuses to mix methods
        checked_names_below(tuner.model, config)
    plan = tuner.plan_adapter(name, config) if is_new else tuner.own_record().adapter(name).plan
    load = Load()
    with setting(_load, load), _checked_files(tuner.model, plan, named, load):
        result = original(model, *args, **kwargs)
    if is_new:
        _settle_training(model, named)
    return result


def load_weights(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`load_peft_weights`, as PeftModel calls it."""
    load = _load.get()
    return original(*args, **kwargs) if load is None or load.tensors is None else dict(load.tensors)


def check_stacked_folder(model: nn.Module, source: str | os.PathLike[str], options: Mapping[str, Any]) -> None:
    """For a load into an adapter that the model has already, as in a resumed run."""
    folder = os.path.join(source, options.get("subfolder") or "")
    if has_stacked_note(folder):
        tuner = tuner_of(model)
        checked_names_below(model if tuner is None else tuner.model, peft.PeftConfig.from_pretrained(folder))


@contextmanager
def _checked_files(base: Any, plan: Plan, named: Mapping[str, Any], load: Load) -> Iterator[None]:
    load.tensors = read_tensors(named["model_id"], named)
    checked = check_tensors(base, plan, load.tensors, named.get("ignore_mismatched_sizes", False))
    # PEFT lays an offloaded model out afresh, because LoRA renames its weights. Our parts rename nothing.
    keeps_layout = checked.has_parts_only and not (named.get("device_map") or named.get("max_memory"))
    device_map = vars(base).pop("hf_device_map", None) if keeps_layout else None
    try:
        with setting(is_loading, True):
            yield
    finally:
        if device_map is not None:
            base.hf_device_map = device_map


def _settle_training(model: nn.Module, named: Mapping[str, Any]) -> None:
    if (tuner := tuner_of(model)) is not None:
        tuner.set_trainable(named.get("adapter_name", "default"), named.get("is_trainable"))
