"""Wrappers of Trainer's methods. Every TRL trainer inherits them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from peft import PeftModel, set_peft_model_state_dict
from torch import nn

from trl_gqa_adapter.adapter.compat import named_arguments
from trl_gqa_adapter.adapter.loading import read_tensors
from trl_gqa_adapter.adapter.prompt import GatedPrompt


def init_in_full_precision(init: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    init(trainer, *args, **kwargs)
    _restore_full_precision(trainer)


def train_in_full_precision(train: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    _restore_full_precision(trainer)  # bf16_full_eval casts the model for good, and so does older TRL after __init__
    return train(trainer, *args, **kwargs)


def load_checkpoint(load: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    load(trainer, *args, **kwargs)
    _load_every_adapter(trainer, named_arguments(load, (trainer, *args), kwargs)["resume_from_checkpoint"])


def load_best_model(load: Callable[..., None], trainer: Any) -> None:
    if not _load_every_adapter(trainer, trainer.state.best_model_checkpoint):
        load(trainer)


def _prompts(model: nn.Module) -> list[GatedPrompt]:
    return [module for module in model.modules() if isinstance(module, GatedPrompt)]


def _restore_full_precision(trainer: Any) -> None:
    if not trainer.is_deepspeed_enabled:  # it keeps fp32 copies of its own, and ZeRO-3 wants one dtype throughout
        for prompt in _prompts(trainer.model):
            prompt.restore_full_precision()


def _load_every_adapter(trainer: Any, checkpoint: str) -> bool:
    """Load each adapter from its own folder. Returns whether the checkpoint was one for us to load."""
    model = getattr(trainer.model, "_orig_mod", trainer.model)
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or not _prompts(model):
        return False
    if isinstance(model, PeftModel):
        folders = {name: Path(checkpoint, "" if name == "default" else name) for name in model.peft_config}
    elif getattr(model, "_hf_peft_config_loaded", False):  # saves its active adapter alone
        folders = {model.active_adapters()[0]: Path(checkpoint)}
    else:
        return False
    saved = {name: folder for name, folder in folders.items() if (folder / "adapter_config.json").is_file()}
    for name, folder in saved.items():
        set_peft_model_state_dict(model, read_tensors(str(folder), {}), adapter_name=name)
    return bool(saved)
