"""What is saved with an adapter beside its tensors: its base, the adapters below it, and its tokenizer."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import peft
from torch import nn

from trl_gqa_adapter.models.history import bare_model, tokenizer_of
from trl_gqa_adapter.storage import exported
from trl_gqa_adapter.storage.base_record import describe_base
from trl_gqa_adapter.storage.config_file import involves_prompts, recording
from trl_gqa_adapter.tuner.config import PeftConfig, is_prompt_config
from trl_gqa_adapter.tuner.peft_tuner import tuner_of
from trl_gqa_adapter.tuner.record import record_of
from trl_gqa_adapter.tuner.stacking import adapters_below


def has_own_adapters(model: nn.Module) -> bool:
    """Whether what this model saves is an adapter of ours, or one that was trained over our prompts."""
    configs = getattr(model, "peft_config", {}).values()
    if (record := record_of(model)) is not None:
        return record.manager != "peft" or tuner_of(model) is not None  # or else the prompts are above this model
    is_export = exported.block_of(getattr(bare_model(model), "config", None)) is not None
    return is_export or any(involves_prompts(config) and not is_prompt_config(config) for config in configs)


@contextmanager
def recording_origins(model: nn.Module, configs: Mapping[str, PeftConfig]) -> Iterator[None]:
    """Inside the block, these configs of the model are saved with what they were trained on."""
    tuner = tuner_of(model)
    with ExitStack() as stamps:
        for name, config in configs.items():
            is_top_stage = isinstance(model, peft.PeftModel)  # on a plain model, adapters take turns
            below = adapters_below(model if tuner is None else tuner.model, config) if is_top_stage else []
            stamps.enter_context(recording(config, describe_base(model, name, config.revision), below))
        yield


def save_tokenizer(model: nn.Module, config: PeftConfig, folder: str | os.PathLike[str]) -> None:
    """A Trainer saves its own too, but only in `save_model`, and one folder above a named adapter."""
    if (tokenizer := tokenizer_of(model, config)) is not None:
        tokenizer.save_pretrained(folder)
