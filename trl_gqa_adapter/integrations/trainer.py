"""Wrappers of Trainer's methods. Every TRL trainer inherits them."""

from collections.abc import Callable
from typing import Any

from trl_gqa_adapter.compat import uncompiled
from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.integrations.transformers_exported import check_can_be_saved
from trl_gqa_adapter.tuner.peft_tuner import tuner_of
from trl_gqa_adapter.tuner.record import record_of, records_in
from trl_gqa_adapter.tuner.sources import remember_tokenizer
from trl_gqa_adapter.tuner.stacking import check_training_can_be_saved


def init(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    original(trainer, *args, **kwargs)
    _restore_full_precision(trainer)
    if record_of(model := uncompiled(trainer.model)) is not None:
        remember_tokenizer(model, vars(trainer).get("processing_class") or vars(trainer).get("tokenizer"))


def train(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    model = uncompiled(trainer.model)
    if (record := record_of(model)) is not None:
        check_training_can_be_saved(model, saves_prompts_alone=tuner_of(model) is not None)
        if record.manager == "transformers" and len(record.active) > 1:
            raise AdapterError(f"transformers can save only one active adapter, and {record.active} are active.")
        _restore_full_precision(trainer)  # bf16_full_eval casts the model for good, and older TRL does after __init__
    check_can_be_saved(model)
    return original(trainer, *args, **kwargs)


def _restore_full_precision(trainer: Any) -> None:
    if not trainer.is_deepspeed_enabled:  # it keeps fp32 copies of its own, and ZeRO-3 wants one dtype throughout
        adapters = (adapter for record in records_in(trainer.model) for adapter in record.adapters.values())
        for part in (part for adapter in adapters for part in adapter.parts):
            part.restore_full_precision()
