"""LlamaAdapterConfig, and what an adaption prompt's config trains besides its prompts."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from peft import AdaptionPromptConfig

from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.switch import require_patches

FP32 = torch.finfo(torch.float32)
EXTRA_FIELDS = ("modules_to_save", "trainable_token_indices")
CLASSIFIER_NAMES = ["classifier", "pre_classifier", "score"]
HEAD_NAMES = {"SEQ_CLS": CLASSIFIER_NAMES, "TOKEN_CLS": CLASSIFIER_NAMES, "QUESTION_ANS": ["qa_outputs"]}


@dataclass
class LlamaAdapterConfig(AdaptionPromptConfig):
    """An adaption prompt that trains at LoRA's learning rates.

    The optimizer sees the prompt and the gate divided by their scales, so each step moves them that much further.
    The prompt's scale and spread are in units of the layer's own input, which lets them carry over between models.

    Args:
        adapter_len: Prompt tokens in each layer.
        adapter_layers: How many of the top layers get a prompt. By default, all but the lowest two.
        modules_to_save, trainable_token_indices: As in LoraConfig.
        gate: "scalar" for one gate in each layer, or "per_head" for the paper's, which stock PEFT cannot load.
        prompt_std: The standard deviation of the random draw that a new prompt is made from.
        prompt_scale: How much further a step moves the prompt. A power of two, so that saving is exact.
        gate_scale: The same for the gate.
    """

    adapter_len: int = 10
    adapter_layers: int | None = None
    modules_to_save: list[str] | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None
    gate: Literal["scalar", "per_head"] = "scalar"
    prompt_std: float = 0.25
    prompt_scale: float = 32.0
    gate_scale: float = 8.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_fields()

    def check_fields(self) -> None:
        if self.gate not in ("scalar", "per_head"):
            raise AdapterError(f'gate must be "scalar" or "per_head", not {self.gate!r}.')
        for name in ("prompt_std", "prompt_scale", "gate_scale"):
            value = getattr(self, name)
            if not isinstance(value, (int, float)) or not FP32.tiny <= value <= FP32.max:
                raise AdapterError(f"{name} must be a positive number that fits in fp32, not {value!r}.")
            if name != "prompt_std" and math.frexp(value)[0] != 0.5:
                raise AdapterError(f"{name} must be a power of two, so that saving is exact, not {value!r}.")

    @property
    def is_prompt_learning(self) -> bool:
        # PEFT reads this before it builds a tuner. The stock tuner would ignore the scales without a word.
        require_patches("use a LlamaAdapterConfig")
        return False


def head_names(config: AdaptionPromptConfig) -> list[str]:
    """The output heads that PEFT trains and saves for this task type."""
    return HEAD_NAMES.get(getattr(config.task_type, "value", config.task_type) or "", [])


def has_extra_modules(config: AdaptionPromptConfig) -> bool:
    """Whether the adapter trains anything besides prompts, gates and its task's head."""
    return bool(config.trainable_token_indices or set(config.modules_to_save or ()) - set(head_names(config)))
