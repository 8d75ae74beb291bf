"""Wrappers of what adds, disables and deletes an adapter, for what a tuner cannot settle from inside."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel

from trl_gqa_adapter.compat import stock_activates_new_prompts
from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.patches.call import Call
from trl_gqa_adapter.stacking.covering import add_beside_others, covering, new_record
from trl_gqa_adapter.stacking.lower_adapters import adapters_below
from trl_gqa_adapter.storage.config_file import involves_prompts, recorded_below
from trl_gqa_adapter.storage.loading import check_stack
from trl_gqa_adapter.tuner.config import AdaptionPromptConfig, PeftConfig, is_prompt_config
from trl_gqa_adapter.tuner.in_place import activate
from trl_gqa_adapter.tuner.peft_tuner import AdaptionPromptTuner, check_has_no_prompts, inner_model, tuner_of
from trl_gqa_adapter.tuner.plan import check_can_share_projections, make_plan
from trl_gqa_adapter.tuner.record import Holder, check_name, record_of, records_in
from trl_gqa_adapter.tuner.stock import check_fits_stock, runs_on_stock_peft

TRL_REFERENCE = "ref"  # TRL's name for the frozen copy that DPO and GRPO compare with


def init(
    call: Call,
    peft_model: PeftModel,
    model: PreTrainedModel,
    peft_config: PeftConfig,
    adapter_name: str = "default",
    autocast_adapter_dtype: bool = True,
    low_cpu_mem_usage: bool = False,
) -> None:
    check_stack(model, peft_config)
    if is_prompt_config(peft_config) and not runs_on_stock_peft(model):
        check_has_no_prompts(model)
        # Older releases make the extras themselves, and a head's only if the config names it, as the plan's does.
        config = make_plan(model, peft_config).as_argument()
        call(peft_config=config, **({"low_cpu_mem_usage": False} if low_cpu_mem_usage else {}))
        if (tuner := tuner_of(peft_model)) is not None:
            tuner.own_record().claim_extras(model, adapter_name)
            tuner.set_trainable(adapter_name)
        return
    # Another method goes on the model inside our PeftModel. On that PeftModel itself, it would share our configs, and
    # double the prefix of every key that it saves.
    with ExitStack() as undo_on_failure:
        for record in records_in(model):
            if not peft_config.is_prompt_learning:
                check_can_share_projections(record.part_plans)
            undo_on_failure.enter_context(covering(inner_model(model), record))
        call(model=inner_model(model))


def build_tuner(
    call: Call, model: PreTrainedModel, configs: Mapping[str, AdaptionPromptConfig], adapter_name: str
) -> object:
    if runs_on_stock_peft(model):
        check_fits_stock(model, configs[adapter_name])
        return call()
    check_has_no_prompts(model)
    check_name(adapter_name, [])
    plan = make_plan(model, configs[adapter_name])
    return AdaptionPromptTuner(model, new_record(model, plan.decoder, Holder.PEFT_MODEL), adapter_name, plan)


def inject_adapter_in_model(
    call: Call, peft_config: PeftConfig, model: PreTrainedModel, adapter_name: str = "default"
) -> object:
    check_stack(model, peft_config)
    stays_active = names_below(model, peft_config)
    if is_prompt_config(peft_config) and not runs_on_stock_peft(model):
        add_beside_others(model, make_plan(model, peft_config), adapter_name, stays_active)
        return model
    record = record_of(model)
    if record is None or record.is_covered:
        return call()
    check_can_share_projections(record.part_plans)
    has_extras = getattr(peft_config, "modules_to_save", None) or getattr(peft_config, "trainable_token_indices", None)
    if adapter_name in record.adapters and (record.is_in_place or has_extras or record.extras):
        raise AdapterError(f"The model already has an adapter named {adapter_name!r}.")
    active, enabled = record.active, record.enabled
    result = call()
    if record.is_in_place:
        activate(model, record, [adapter_name, *stays_active], enabled)
    else:
        record.switch(active, enabled)
    for adapter in record.adapters.values():  # as PEFT freezes all else, stock prompts included
        adapter.requires_grad_(False)
    return result


def names_below(model: nn.Module, config: PeftConfig) -> list[str]:
    """The model's own names for the adapters that this one was trained over, which stay active beside it."""
    return [lower.name for lower in adapters_below(model, config)] if recorded_below(config) else []


def add_adapter(call: Call, model: PeftModel, adapter_name: str, peft_config: PeftConfig) -> object:
    if not involves_prompts(peft_config):
        return call()
    check_stack(model, peft_config)
    if (tuner := tuner_of(model)) is None or not is_prompt_config(peft_config):
        if is_prompt_config(peft_config) and runs_on_stock_peft(model):
            check_fits_stock(model, peft_config)
        return call()
    plan = tuner.plan_adapter(adapter_name, peft_config)  # raise here: after an error PEFT deletes that name's config
    is_reference = adapter_name == TRL_REFERENCE and any(peft_config is each for each in tuner.peft_config.values())
    with tuner.own_record().claiming_extras(tuner.model, adapter_name), _without_earlier_modules_to_save(model):
        result = call(peft_config=plan.as_argument())
    tuner.set_trainable(adapter_name)
    if plan.is_plain and stock_activates_new_prompts() and not is_reference:  # TRL would go on to train its reference
        model.set_adapter(adapter_name)
    return result


@contextmanager
def _without_earlier_modules_to_save(model: PeftModel) -> Iterator[None]:
    """Older releases keep one set for all adapters, and would give a new adapter a copy of everything in it."""
    earlier = vars(model).get("modules_to_save")
    if earlier:
        model.modules_to_save = None
    try:
        yield
    finally:
        if earlier:
            model.modules_to_save = {*earlier, *(model.modules_to_save or ())}


def switch_extras(call: Call, model: nn.Module) -> object:
    """PEFT's `_set_adapter`, which older releases call on every extra after the tuner has switched its own."""
    return call() if tuner_of(model) is None else None


def disable_adapter(call: Call, model: PeftModel) -> object:
    tuner = tuner_of(model)
    return call() if tuner is None else _disabled(model, tuner)


@contextmanager
def _disabled(model: PeftModel, tuner: AdaptionPromptTuner) -> Iterator[None]:
    """Older releases' own block turns the adapter back on when an inner block ends."""
    was_enabled, flag = tuner.own_record().enabled, getattr(model, "_adapters_disabled", False)
    tuner.disable_adapter_layers()
    model._adapters_disabled = True  # which `has_active_enabled_adapter` reads
    try:
        yield
    finally:
        model._adapters_disabled = flag
        if was_enabled:
            tuner.enable_adapter_layers()


def delete_adapter(model: PeftModel, adapter_name: str) -> None:
    """For releases that pass this call straight to the tuner, and go on naming the deleted adapter as active."""
    model.base_model.delete_adapter(adapter_name)
    if (tuner := tuner_of(model)) is not None and tuner.active_adapters:
        model.active_adapter = tuner.active_adapters[0]
