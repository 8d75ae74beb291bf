"""Wrappers of PeftModel's own methods, for what a tuner cannot settle from inside."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from trl_gqa_adapter.compat import named_arguments, stock_activates_new_prompts
from trl_gqa_adapter.integrations.peft_functions import checked_names_below
from trl_gqa_adapter.integrations.saving import has_own_adapters, recording_origins, save_tokenizer
from trl_gqa_adapter.storage.config_file import involves_prompts
from trl_gqa_adapter.tuner.config import is_prompt_config
from trl_gqa_adapter.tuner.peft_tuner import AdaptionPromptTuner, check_has_no_prompts, tuner_of
from trl_gqa_adapter.tuner.plan import make_plan
from trl_gqa_adapter.tuner.record import records_in
from trl_gqa_adapter.tuner.scale import check_can_share_projections
from trl_gqa_adapter.tuner.stacking import check_training_can_be_saved, covering
from trl_gqa_adapter.tuner.stock import check_fits_stock, runs_on_stock_peft

INIT_ARGUMENTS = ("self", "model", "peft_config", "adapter_name")
ADD_ARGUMENTS = ("self", "adapter_name", "peft_config")
SAVE_ARGUMENTS = (
    "save_directory",
    "safe_serialization",
    "selected_adapters",
    "save_embedding_layers",
    "is_main_process",
)
TRL_REFERENCE = "ref"


def _call_with(
    original: Callable[..., Any], names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any], **changes: Any
) -> Any:
    """Call with some arguments changed, and each in the position or under the keyword that it came with."""
    positional = [changes.get(name, value) for name, value in zip(names, args, strict=False)]
    return original(*positional, *args[len(names) :], **{name: changes.get(name, kwargs[name]) for name in kwargs})


def init(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    named = named_arguments(INIT_ARGUMENTS, args, kwargs)
    model, config, name = named.get("model"), named.get("peft_config"), named.get("adapter_name", "default")
    if model is None or config is None:
        return original(*args, **kwargs)
    checked_names_below(model, config)
    if is_prompt_config(config) and not runs_on_stock_peft(model):
        check_has_no_prompts(model)
        # Older releases make the wrappers themselves, and a head's only if the config names it.
        changes = {"peft_config": make_plan(model, config).config, "low_cpu_mem_usage": False}
        _call_with(original, INIT_ARGUMENTS, args, kwargs, **changes)
        if (tuner := tuner_of(named["self"])) is not None:
            tuner.own_record().claim_wrappers(model, name)
            tuner.set_trainable(name)
        return None
    if not records_in(model):
        return original(*args, **kwargs)
    # PEFT would share the lower PeftModel's configs with this one, and double the prefix of every saved key.
    inner = tuner.model if (tuner := tuner_of(model)) is not None else model
    with ExitStack() as undo_on_failure:
        for record in records_in(inner):
            check_can_share_projections(record.part_plans, not config.is_prompt_learning)
            undo_on_failure.enter_context(covering(inner, record))
        _call_with(original, INIT_ARGUMENTS, args, kwargs, model=inner)
    return None


def add_adapter(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    named = named_arguments(ADD_ARGUMENTS, args, kwargs)
    model, config, name = named["self"], named.get("peft_config"), named.get("adapter_name", "")
    if config is None or not involves_prompts(config):
        return original(*args, **kwargs)
    tuner = tuner_of(model)
    checked_names_below(model if tuner is None else tuner.model, config)
    if tuner is None or not is_prompt_config(config):
        if is_prompt_config(config) and runs_on_stock_peft(model):
            check_fits_stock(model, config)
        return original(*args, **kwargs)
    plan = tuner.plan_adapter(name, config)  # raise out here: after an error PEFT deletes that name's config
    is_reference = name == TRL_REFERENCE and config is tuner.peft_config.get("default")
    with tuner.own_record().claiming_wrappers(tuner.model, name), _without_earlier_modules_to_save(model):
        result = _call_with(original, ADD_ARGUMENTS, args, kwargs, peft_config=plan.config)
    tuner.set_trainable(name)
    if plan.is_plain and stock_activates_new_prompts() and not is_reference:  # TRL would go on to train its reference
        model.set_adapter(name)
    return result


@contextmanager
def _without_earlier_modules_to_save(model: Any) -> Iterator[None]:
    """Older releases keep one set for all adapters, and would give a new adapter a copy of everything in it."""
    earlier = vars(model).get("modules_to_save")
    if earlier:
        model.modules_to_save = None
    try:
        yield
    finally:
        if earlier:
            model.modules_to_save = {*earlier, *(model.modules_to_save or ())}


def switch_wrappers(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """PEFT's `_set_adapter`, which older releases call on every wrapper after the tuner has switched its own."""
    is_ours = tuner_of(named_arguments(["model"], args, kwargs).get("model")) is not None
    return None if is_ours else original(*args, **kwargs)


def disable_adapter(original: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    tuner = tuner_of(model)
    return original(model, *args, **kwargs) if tuner is None else _disabled(model, tuner)


@contextmanager
def _disabled(model: nn.Module, tuner: AdaptionPromptTuner) -> Iterator[None]:
    """PEFT's own turns the adapter back on when an inner block ends."""
    was_enabled = tuner.own_record().enabled and tuner.reference not in tuner.own_record().active
    tuner.disable_adapter_layers()
    flag = {name: vars(model)[name] for name in vars(model).keys() & {"_adapters_disabled"}}  # from peft 0.18
    vars(model).update(dict.fromkeys(flag, True))
    try:
        yield
    finally:
        vars(model).update(flag)
        if was_enabled:
            tuner.enable_adapter_layers()


def delete_adapter(model: Any, *args: Any, **kwargs: Any) -> Any:
    """For releases that pass this call straight to the tuner, and go on naming the deleted adapter as active."""
    result = model.base_model.delete_adapter(*args, **kwargs)
    if (tuner := tuner_of(model)) is not None and tuner.active_adapters:
        model.active_adapter = tuner.active_adapters[0]
    return result


def save_pretrained(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if (tuner := tuner_of(model)) is not None:
        tuner.own_record()
    check_training_can_be_saved(model, saves_prompts_alone=tuner is not None)
    if not has_own_adapters(model):
        return original(model, *args, **kwargs)
    named = named_arguments(SAVE_ARGUMENTS, args, kwargs)
    selected = named.get("selected_adapters")
    configs = {name: config for name, config in model.peft_config.items() if selected is None or name in selected}
    with recording_origins(model, configs):
        result = original(model, *args, **kwargs)
    for name, config in configs.items() if named.get("is_main_process", True) else ():
        save_tokenizer(model, config, os.path.join(named["save_directory"], "" if name == "default" else name))
    return result
