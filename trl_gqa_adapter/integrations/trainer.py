"""Wrappers of Trainer's methods. Every TRL trainer inherits them."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from peft import PeftConfig, set_peft_model_state_dict

from trl_gqa_adapter.compat import named_arguments, uncompiled
from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.integrations.peft_config import FILE_NAME
from trl_gqa_adapter.integrations.peft_loading import check_stacked_folder
from trl_gqa_adapter.integrations.transformers_exported import check_can_be_saved
from trl_gqa_adapter.models.decoder import unwrapped
from trl_gqa_adapter.storage.tensor_file import has_tensor_file, read_tensors
from trl_gqa_adapter.tuner.peft_tuner import tuner_of
from trl_gqa_adapter.tuner.record import Record, record_of, records_in
from trl_gqa_adapter.tuner.sources import remember_tokenizer
from trl_gqa_adapter.tuner.stacking import check_training_can_be_saved
from trl_gqa_adapter.tuner.step_sizes import take_step_sizes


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


def load_checkpoint(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    checkpoint = named_arguments(["resume_from_checkpoint"], args, kwargs).get("resume_from_checkpoint")
    with ExitStack() as if_refused:
        # The optimizer's state is in units of the step sizes, so they come from the checkpoint, as the rate does.
        if (record := record_of(model := uncompiled(trainer.model))) is not None and checkpoint is not None:
            for name, folder in _adapter_folders(unwrapped(model), record, checkpoint).items():
                if not (adapter := record.adapter(name)).plan.is_plain and (folder / FILE_NAME).is_file():
                    if_refused.callback(take_step_sizes, adapter, copy.copy(adapter.plan.config))
                    take_step_sizes(adapter, PeftConfig.from_pretrained(str(folder)))
        if not _load_every_adapter(trainer, checkpoint):
            original(trainer, *args, **kwargs)
        if_refused.pop_all()


def load_best_model(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    if not _load_every_adapter(trainer, trainer.state.best_model_checkpoint):
        original(trainer, *args, **kwargs)


def _restore_full_precision(trainer: Any) -> None:
    if not trainer.is_deepspeed_enabled:  # it keeps fp32 copies of its own, and ZeRO-3 wants one dtype throughout
        adapters = (adapter for record in records_in(trainer.model) for adapter in record.adapters.values())
        for part in (part for adapter in adapters for part in adapter.parts):
            part.restore_full_precision()


def _adapter_folders(model: Any, record: Record, checkpoint: str) -> dict[str, Path]:
    if tuner_of(model) is not None:
        return {name: Path(checkpoint, "" if name == "default" else name) for name in record.adapters}
    if record.manager == "transformers" and getattr(model, "_hf_peft_config_loaded", False):
        return dict.fromkeys(record.active[:1], Path(checkpoint))  # it saves its active adapter alone
    return {}


def _load_every_adapter(trainer: Any, checkpoint: str | None) -> bool:
    """Load each adapter from its own folder. Returns whether the checkpoint was one for us to load."""
    model = uncompiled(trainer.model)
    record = record_of(model)
    if record is None or checkpoint is None:
        return False
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        check_stacked_folder(unwrapped(model), checkpoint, {})
        return False
    folders = _adapter_folders(model, record, checkpoint)
    saved = {name: folder for name, folder in folders.items() if has_tensor_file(folder)}
    if not folders or not saved.keys() >= set(record.active):
        return False
    for name, folder in saved.items():
        check_stacked_folder(model, folder, {})
        set_peft_model_state_dict(model, read_tensors(folder, {}), adapter_name=name)
    if tuner_of(model) is not None:  # as Trainer does, add those that the checkpoint has and the model lacks
        active = model.active_adapter
        for folder in sorted(filter(has_tensor_file, Path(checkpoint).iterdir())):
            if folder.name not in saved:
                model.load_adapter(str(folder), folder.name, is_trainable=False)
                model.set_adapter(active)
    return True
