"""Wrappers of what Trainer saves and loads its checkpoints with."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from peft import PeftConfig, PeftModel, set_peft_model_state_dict

from trl_gqa_adapter.compat import named_arguments, uncompiled
from trl_gqa_adapter.integrations.peft_config import FILE_NAME
from trl_gqa_adapter.integrations.peft_loading import check_stacked_folder
from trl_gqa_adapter.integrations.saving import recording_origins
from trl_gqa_adapter.integrations.trainer import note_trainers_tokenizer
from trl_gqa_adapter.models.decoder import unwrapped
from trl_gqa_adapter.storage.config_file import recorded_below
from trl_gqa_adapter.storage.tensor_file import has_tensor_file, read_tensors
from trl_gqa_adapter.tuner.config import OwnConfig
from trl_gqa_adapter.tuner.peft_tuner import tuner_of
from trl_gqa_adapter.tuner.record import Adapter, Record, record_of
from trl_gqa_adapter.tuner.step_sizes import take_step_sizes


def save_optimizer(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    """With FSDP's sharded state dict Trainer saves no config, which records the step sizes and the adapters below."""
    original(trainer, *args, **kwargs)
    if not trainer.is_fsdp_enabled or not trainer.args.should_save:
        return
    model: Any = unwrapped(uncompiled(trainer.model))
    checkpoint = named_arguments(["output_dir"], args, kwargs)["output_dir"]
    if (record := record_of(model)) is not None and (folders := _config_folders(model, record, checkpoint)):
        configs = {name: model.peft_config[name] for name, folder in folders.items() if not has_tensor_file(folder)}
        with recording_origins(model, configs):
            for name, config in configs.items():
                if isinstance(config, OwnConfig) or recorded_below(config):
                    config.save_pretrained(str(folders[name]))


def load_checkpoint(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    checkpoint = named_arguments(["resume_from_checkpoint"], args, kwargs).get("resume_from_checkpoint")
    with _taking_step_sizes(trainer.model, checkpoint):
        if not _load_every_adapter(trainer, checkpoint):
            original(trainer, *args, **kwargs)
    note_trainers_tokenizer(trainer)  # a load forgets it


def load_deepspeed_checkpoint(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    named = named_arguments(["deepspeed_engine", "checkpoint_path"], args, kwargs)
    model, checkpoint = uncompiled(named["deepspeed_engine"].module), named["checkpoint_path"]
    _check_adapters_below(model, checkpoint)
    with _taking_step_sizes(model, checkpoint):
        original(*args, **kwargs)


def load_best_model(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    if not _load_every_adapter(trainer, trainer.state.best_model_checkpoint):
        original(trainer, *args, **kwargs)
    note_trainers_tokenizer(trainer)


@contextmanager
def _taking_step_sizes(model: Any, checkpoint: str | None) -> Iterator[None]:
    """The optimizer's state is in units of the step sizes, so they come from the checkpoint, as the rate does."""
    with ExitStack() as if_refused:
        for adapter, config, folder in _adapters_with_step_sizes(model, checkpoint):
            if_refused.callback(take_step_sizes, adapter, config, dict(vars(config)))
            if (folder / FILE_NAME).is_file():
                take_step_sizes(adapter, config, vars(PeftConfig.from_pretrained(str(folder))))
            elif not any(Path(str(checkpoint)).rglob(FILE_NAME)):  # as earlier releases left a sharded state dict
                take_step_sizes(adapter, config, config.implied_if_not_saved)
        yield
        if_refused.pop_all()


def _adapters_with_step_sizes(model: Any, checkpoint: str | None) -> Iterator[tuple[Adapter, OwnConfig, Path]]:
    if (record := record_of(model := uncompiled(model))) is not None and checkpoint is not None:
        for name, folder in _adapter_folders(unwrapped(model), record, checkpoint).items():
            if isinstance(config := (adapter := record.adapter(name)).plan.config, OwnConfig):
                yield adapter, config, folder


def _config_folders(model: Any, record: Record, checkpoint: str) -> dict[str, Path]:
    """Where a checkpoint has each adapter of the top stage, whatever its method."""
    if isinstance(model, PeftModel):
        return {name: Path(checkpoint, "" if name == "default" else name) for name in model.peft_config}
    if record.manager == "transformers" and getattr(model, "_hf_peft_config_loaded", False):
        return dict.fromkeys(record.active[:1], Path(checkpoint))  # it saves its active adapter alone
    return {}


def _adapter_folders(model: Any, record: Record, checkpoint: str) -> dict[str, Path]:
    """Those of them that are ours."""
    is_under_another = isinstance(model, PeftModel) and tuner_of(model) is None
    return {} if is_under_another else _config_folders(model, record, checkpoint)


def _check_adapters_below(model: Any, checkpoint: str) -> None:
    """For FSDP and DeepSpeed, which load a checkpoint without reading its configs."""
    record = record_of(model)
    for folder in {Path(checkpoint), *(_config_folders(model, record, checkpoint).values() if record else ())}:
        check_stacked_folder(model, folder, {})


def _load_every_adapter(trainer: Any, checkpoint: str | None) -> bool:
    """Load each adapter from its own folder. Returns whether the checkpoint was one for us to load."""
    model = uncompiled(trainer.model)
    record = record_of(model)
    if record is None or checkpoint is None or trainer.is_deepspeed_enabled:  # see `load_deepspeed_checkpoint`
        return False
    if trainer.is_fsdp_enabled:
        _check_adapters_below(unwrapped(model), checkpoint)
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
