"""What is saved with an adapter beside its tensors: its base, the adapters below it, and its tokenizer."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import peft
from torch import nn

from trl_gqa_adapter.models.history import bare_model, location_of, tokenizer_of
from trl_gqa_adapter.stacking.lower_adapters import adapters_below
from trl_gqa_adapter.stacking.stages import active_configs
from trl_gqa_adapter.storage import exported
from trl_gqa_adapter.storage.base_record import describe_base
from trl_gqa_adapter.storage.config_file import involves_prompts, recording
from trl_gqa_adapter.storage.file_groups import TOKENIZER, copy_tokenizer
from trl_gqa_adapter.tuner.config import PeftConfig, is_prompt_config
from trl_gqa_adapter.tuner.peft_tuner import tuner_of
from trl_gqa_adapter.tuner.record import record_of


def has_own_adapters(model: nn.Module) -> bool:
    """Whether what this model saves is an adapter of ours, or one that was trained over our prompts."""
    configs = getattr(model, "peft_config", {}).values()
    if (record := record_of(model)) is not None:
        return not record.is_in_a_peft_model or tuner_of(model) is not None  # or else the prompts are above this model
    is_export = exported.block_of(getattr(bare_model(model), "config", None)) is not None
    return is_export or any(involves_prompts(config) and not is_prompt_config(config) for config in configs)


@contextmanager
def recording_origins(model: nn.Module, configs: Mapping[str, PeftConfig]) -> Iterator[None]:
    """Inside the block, these configs of the model are saved with what they were trained on."""
    with ExitStack() as stamps:
        for name, config in configs.items():
            is_top_stage = isinstance(model, peft.PeftModel)  # on a plain model, adapters take turns
            below = adapters_below(model, config) if is_top_stage else []
            stamps.enter_context(recording(config, describe_base(model, name, config.revision), below))
        yield


def adapter_folders(model: nn.Module, root: str | Path) -> dict[str, Path]:
    """Where a save puts each adapter of the top stage, whatever its method."""
    if isinstance(model, peft.PeftModel):
        return {name: Path(root, "" if name == "default" else name) for name in model.peft_config}
    is_saved_alone = getattr(model, "_hf_peft_config_loaded", False)  # transformers saves its one active adapter
    return dict.fromkeys(list(active_configs(model))[:1], Path(root)) if is_saved_alone else {}


@contextmanager
def saving_adapters(model: peft.PeftModel, folders: Mapping[str, Path], is_main_process: bool) -> Iterator[None]:
    """Around the library's own save, which writes each adapter's config and tensors into its folder."""
    with recording_origins(model, {name: model.peft_config[name] for name in folders}):
        yield
    for name, folder in folders.items() if is_main_process else ():
        _save_tokenizer(model, model.peft_config[name], folder)


def _save_tokenizer(model: nn.Module, config: PeftConfig, folder: Path) -> None:
    """The one that trained. A Trainer saves it too, but only in `save_model`, and above a named adapter's folder."""
    tokenizer, source = tokenizer_of(model, config), location_of(model, config)
    file = source.file("tokenizer_config.json", download=False) if source and tokenizer is None else None
    if tokenizer is not None:
        tokenizer.save_pretrained(str(folder))
    elif file is not None and not TOKENIZER.is_in(folder):
        copy_tokenizer(file.parent, folder)
