"""Wrappers of what Trainer saves and loads its checkpoints with."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from peft import PeftModel
from torch import nn
from transformers import Trainer

from trl_gqa_adapter.compat import uncompiled
from trl_gqa_adapter.models.decoder import unwrapped
from trl_gqa_adapter.models.locations import Location
from trl_gqa_adapter.patches.call import Call
from trl_gqa_adapter.patches.trainer.run import note_trainers_tokenizer
from trl_gqa_adapter.storage.config_file import recorded_below
from trl_gqa_adapter.storage.loading import Saved, check_stack, load_adapter, read_own_config
from trl_gqa_adapter.storage.saving import adapter_folders, recording_origins
from trl_gqa_adapter.storage.tensor_file import has_tensor_file
from trl_gqa_adapter.tuner.config import OwnConfig, is_prompt_config
from trl_gqa_adapter.tuner.peft_tuner import tuner_of
from trl_gqa_adapter.tuner.record import record_of
from trl_gqa_adapter.tuner.step_sizes import take_step_sizes


def save_optimizer(call: Call, trainer: Trainer, output_dir: str) -> None:
    """With FSDP's sharded state dict Trainer saves no config, which records the step sizes and the adapters below."""
    call()
    model = _model_of(trainer.model)
    if not trainer.is_fsdp_enabled or not trainer.args.should_save or record_of(model) is None:
        return
    folders = {name: each for name, each in adapter_folders(model, output_dir).items() if not has_tensor_file(each)}
    configs = {name: model.peft_config[name] for name in folders}
    with recording_origins(model, configs):
        for name, config in configs.items():
            if isinstance(config, OwnConfig) or recorded_below(config):
                config.save_pretrained(str(folders[name]))


def load_checkpoint(call: Call, trainer: Trainer, resume_from_checkpoint: str) -> None:
    with _taking_step_sizes(_model_of(trainer.model), resume_from_checkpoint):
        _load(call, trainer, resume_from_checkpoint)


def load_best_model(call: Call, trainer: Trainer) -> None:
    _load(call, trainer, trainer.state.best_model_checkpoint)


def load_deepspeed_checkpoint(call: Call, deepspeed_engine: nn.Module, checkpoint_path: str) -> None:
    model = _model_of(deepspeed_engine.get_submodule("module"))
    _check_stacks(model, checkpoint_path)
    with _taking_step_sizes(model, checkpoint_path):
        call()


def _model_of(prepared: nn.Module) -> PeftModel:
    return unwrapped(uncompiled(prepared))


def _own_folders(model: PeftModel, checkpoint: str) -> dict[str, Path]:
    """Where the checkpoint has each adapter of ours, unless another method is stacked on them."""
    folders = adapter_folders(model, checkpoint) if record_of(model) is not None else {}
    return {name: folder for name, folder in folders.items() if is_prompt_config(model.peft_config[name])}


@contextmanager
def _taking_step_sizes(model: PeftModel, checkpoint: str) -> Iterator[None]:
    """The optimizer's state is in units of the step sizes, so they come from the checkpoint, as the rate does."""
    with ExitStack() as if_refused:
        for name, folder in _own_folders(model, checkpoint).items():
            record, saved = record_of(model), read_own_config(Location(str(folder)))
            if record and saved and isinstance(config := record.adapter(name).plan.config, OwnConfig):
                if_refused.callback(take_step_sizes, record.adapter(name), config, dict(vars(config)))
                take_step_sizes(record.adapter(name), config, vars(saved))
        yield
        if_refused.pop_all()


def _check_stacks(model: PeftModel, checkpoint: str) -> None:
    """For FSDP and DeepSpeed, which load a checkpoint without reading its configs."""
    for folder in {Path(checkpoint), *adapter_folders(model, checkpoint).values()}:
        check_stack(model, read_own_config(Location(str(folder))))


def _load(call: Call, trainer: Trainer, checkpoint: str) -> None:
    """Load each adapter of ours from its own folder, or else leave the checkpoint to Trainer."""
    model = _model_of(trainer.model)
    saved = {name: folder for name, folder in _own_folders(model, checkpoint).items() if has_tensor_file(folder)}
    record, is_sharded = record_of(model), trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
    if trainer.is_fsdp_enabled:  # for DeepSpeed, see `load_deepspeed_checkpoint`
        _check_stacks(model, checkpoint)
    if is_sharded or record is None or not saved or not saved.keys() >= set(record.active):
        call()
    else:
        for name, folder in saved.items():
            load_adapter(model, name, Saved(Location(str(folder))))
        if tuner_of(model) is not None:
            _add_the_rest(model, Path(checkpoint))
    note_trainers_tokenizer(trainer)  # a load forgets it


def _add_the_rest(model: PeftModel, checkpoint: Path) -> None:
    """As Trainer does, add the adapters that the checkpoint has and the model lacks."""
    active = model.active_adapter
    for folder in sorted(filter(has_tensor_file, checkpoint.iterdir())):
        if folder.name not in model.peft_config:
            model.load_adapter(str(folder), folder.name, is_trainable=False)
            model.set_adapter(active)
