"""The saved adapters that make up a model: one, or the two of a stack."""

from dataclasses import dataclass

import peft
import torch

from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.storage.config_file import recorded_below
from trl_gqa_adapter.tuner.config import PeftConfig


@dataclass
class Choices:
    """The caller's arguments to `export`."""

    tokenizer: object
    base: str | None
    below: str | None
    dtype: torch.dtype | None


@dataclass
class Stage:
    source: str
    config: PeftConfig


def stages_of(adapter: str, below: str | None) -> list[Stage]:
    """From the lowest up."""
    top = _stage(adapter)
    lower = recorded_below(top.config)
    if below is None and any(each.source is None for each in lower):
        raise AdapterError(f"{adapter} was trained over {lower[0]}. Save that one, and give its folder as `below`.")
    sources = [below] if below is not None else [str(each.source) for each in lower]
    return [*map(_stage, sources), top]


def _stage(source: str) -> Stage:
    try:
        config = peft.PeftConfig.from_pretrained(source)
    except AdapterError:
        raise
    except ValueError as error:
        raise AdapterError(f"{source} is not an adapter: it has no readable adapter_config.json.") from error
    check_is_foldable(config)
    return Stage(source, config)


def check_is_foldable(config: PeftConfig) -> None:
    if config.is_prompt_learning:
        raise AdapterError("Prompt tuning and its kin add tokens to the input, and cannot be exported.")
