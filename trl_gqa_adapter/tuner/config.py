"""The configs. An `OwnConfig` lists its parts, so other code only tells those from PEFT's `AdaptionPromptConfig`."""

import math
from dataclasses import dataclass, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeGuard

import torch

from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.models.decoder import Decoder
from trl_gqa_adapter.models.sites import sites_of
from trl_gqa_adapter.parts.part import PartPlan
from trl_gqa_adapter.parts.prompt import GATE, PROMPT, PromptPlan
from trl_gqa_adapter.parts.scale import DOWN, SCALE, UP, ScalePlan
from trl_gqa_adapter.patch_state import require_patches

if TYPE_CHECKING:

    @dataclass
    class PeftConfig:
        """The fields that every supported release has. mypy cannot read them from peft, whose types vary."""

        task_type: str | None = None
        peft_type: str | None = None
        auto_mapping: dict[str, Any] | None = None
        base_model_name_or_path: str | None = None
        revision: str | None = None
        inference_mode: bool = False

        @property
        def is_prompt_learning(self) -> bool: ...

        def __post_init__(self) -> None: ...

        def save_pretrained(self, save_directory: str) -> None: ...

    @dataclass
    class AdaptionPromptConfig(PeftConfig):
        """With the two fields that `patches.peft` adds."""

        target_modules: str | None = None
        adapter_len: int | None = None
        adapter_layers: int | None = None
        modules_to_save: list[str] | None = None
        trainable_token_indices: list[int] | dict[str, list[int]] | None = None

else:
    from peft import AdaptionPromptConfig, PeftConfig

FP32 = torch.finfo(torch.float32)
SPARED_LOWEST_LAYERS = 2  # as in the paper. Longer prompts in fewer layers learn less for their size.
FALLBACK_CONTEXT_LENGTH = 2**16
MOST_RANK = 1024
CLASSIFIER_NAMES = ["classifier", "pre_classifier", "score"]
HEAD_NAMES = {"SEQ_CLS": CLASSIFIER_NAMES, "TOKEN_CLS": CLASSIFIER_NAMES, "QUESTION_ANS": ["qa_outputs"]}


@dataclass
class OwnConfig(AdaptionPromptConfig):
    """A config that only this package can train. It behaves as a LoraConfig does, not as stock PEFT's prompts."""

    saved_as: ClassVar[str]  # the key of its own fields in adapter_config.json
    file_format: ClassVar[int] = 1
    step_fields: ClassVar[tuple[str, ...]]  # those that `step_sizes` reads

    modules_to_save: list[str] | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_fields()

    def check_fields(self) -> None:
        raise NotImplementedError

    def plan_parts(self, decoder: Decoder) -> list[PartPlan]:
        """Fill in the defaults that depend on the model, and list the parts."""
        raise NotImplementedError

    def step_sizes(self, decoder: Decoder, index: int) -> dict[str, float]:
        """How much further than the learning rate a step moves each tensor of this layer, by its name."""
        raise NotImplementedError

    def stock_peft_can_load(self) -> bool:
        raise NotImplementedError

    @classmethod
    def saved_class(cls) -> type["OwnConfig"]:
        """The class that a file loads as. A subclass is its own only if it sets `saved_as`."""
        return next(each for each in cls.__mro__ if "saved_as" in vars(each))

    @property
    def is_prompt_learning(self) -> bool:
        # PEFT reads this before it builds a tuner. The stock tuner would ignore our fields without a word.
        require_patches(f"use a {type(self).__name__}")
        return False


@dataclass
class LlamaAdapterConfig(OwnConfig):
    """An adaption prompt that trains at LoRA's learning rates.

    The optimizer sees the prompt and the gate divided by their step sizes, so each step moves them that much further.
    The prompt's step size and spread are in units of the layer's own input, which lets them carry over between models.

    Args:
        adapter_len: Prompt tokens in each layer.
        adapter_layers: How many of the top layers get a prompt. By default, all but the lowest two.
        modules_to_save, trainable_token_indices: As in LoraConfig.
        gate: "scalar" for one gate in each layer, or "per_head" for the paper's, which stock PEFT cannot load.
        prompt_std: The standard deviation of the random draw that a new prompt is made from.
        prompt_scale: How much further a step moves the prompt. A power of two, so that saving is exact.
        gate_scale: The same for the gate.
    """

    saved_as: ClassVar[str] = "llama_adapter"
    step_fields: ClassVar[tuple[str, ...]] = ("prompt_scale", "gate_scale")

    adapter_len: int = 10
    adapter_layers: int | None = None
    gate: Literal["scalar", "per_head"] = "scalar"  # which learns no slower than a gate for each head
    prompt_std: float = 0.25  # four times more, or less, learns more slowly
    prompt_scale: float = 32.0  # doubling both step sizes acts as doubling the rate: better on GSM8K, worse on WordNet
    gate_scale: float = 8.0

    def check_fields(self) -> None:
        if self.gate not in ("scalar", "per_head"):
            raise AdapterError(f'gate must be "scalar" or "per_head", not {self.gate!r}.')
        _check_size("prompt_std", self.prompt_std)
        for field in self.step_fields:
            _check_step_size(field, getattr(self, field))

    def plan_parts(self, decoder: Decoder) -> list[PartPlan]:
        if self.adapter_layers is None:
            self.adapter_layers = sum(index >= SPARED_LOWEST_LAYERS for index in decoder.attentions) or 1
        per_head = self.gate == "per_head"
        return [
            replace(plan, has_gate_per_head=per_head, std=self.prompt_std, steps=self.step_sizes(decoder, plan.index))
            for plan in plan_prompts(self, decoder)
        ]

    def step_sizes(self, decoder: Decoder, index: int) -> dict[str, float]:
        return {PROMPT: self.prompt_scale, GATE: self.gate_scale}

    def stock_peft_can_load(self) -> bool:
        return self.gate == "scalar"


@dataclass
class LlamaAdapterV2Config(LlamaAdapterConfig):
    """Prompts, a learned scale on the output of every projection and norm, and a low-rank term in every projection.

    It takes LlamaAdapterConfig's fields too. Each step size says how much further than the learning rate a step moves
    that tensor, and is a power of two.

    Args:
        adapter_layers: As in LlamaAdapterConfig, or 0 for no prompts. Such an adapter merges into a plain model.
        rank: That of the low-rank term, or 0 for none.
        scale_step: For the scales, which multiply an output by 1 + scale.
        down_step: For the low-rank term's first matrix, which starts as a standard normal draw.
        up_step: For its second, which starts at zero, in units of the projection's own weights.
        up_taper: Multiplies `up_step` once in the second lowest fifth of the layers, and twice in the lowest.
    """

    saved_as: ClassVar[str] = "llama_adapter_v2"
    file_format: ClassVar[int] = 2
    step_fields: ClassVar[tuple[str, ...]] = (
        *LlamaAdapterConfig.step_fields,
        "scale_step",
        "down_step",
        "up_step",
        "up_taper",
    )

    prompt_scale: float = 16.0
    gate_scale: float = 2.0  # 32 and 8 help a little at 2e-4, and make runs of 400 steps worse at 2e-3 and above
    rank: int = 1  # the most that fits in a seventh of rank-16 LoRA's parameters
    scale_step: float = 4.0  # larger steps suit BANKING77's labels, and smaller ones GSM8K's free text
    down_step: float = 64.0  # so that a random direction becomes a learned one within a short run
    up_step: float = 2.0  # doubling this or `down_step` helps at 2e-4, and costs more than that at 4e-3
    up_taper: float = 0.5  # at 1, the lowest layers' terms make a long run on BANKING77 diverge at 4e-3

    def check_fields(self) -> None:
        super().check_fields()
        _check_size("up_step * up_taper ** 2", self.up_step * self.up_taper**2)
        self.rank = _count("rank", self.rank, 0, MOST_RANK, "")

    def plan_parts(self, decoder: Decoder) -> list[PartPlan]:
        has_prompts = self.adapter_layers != 0 or isinstance(self.adapter_layers, bool)
        parts = super().plan_parts(decoder) if has_prompts else []
        for index, layer in enumerate(decoder.layers):
            steps = self.step_sizes(decoder, index)
            parts += [
                ScalePlan(decoder, index, each.module, each.path, each, self.rank, steps) for each in sites_of(layer)
            ]
        return parts

    def step_sizes(self, decoder: Decoder, index: int) -> dict[str, float]:
        fifth = 5 * index // len(decoder.layers)
        up_step = self.up_step * self.up_taper ** max(2 - fifth, 0)
        return super().step_sizes(decoder, index) | {SCALE: self.scale_step, DOWN: self.down_step, UP: up_step}

    def stock_peft_can_load(self) -> bool:
        return False


def own_configs(parent: type[OwnConfig] = OwnConfig) -> dict[str, type[OwnConfig]]:
    """By `saved_as`. Defining a subclass is enough to add one."""
    found = {parent.saved_as: parent} if "saved_as" in vars(parent) else {}
    for child in parent.__subclasses__():
        found = own_configs(child) | found
    return found


def is_prompt_config(config: object) -> TypeGuard[AdaptionPromptConfig]:
    return isinstance(config, AdaptionPromptConfig)


def plan_prompts(config: AdaptionPromptConfig, decoder: Decoder) -> list[PromptPlan]:
    context = getattr(decoder.config, "max_position_embeddings", None) or FALLBACK_CONTEXT_LENGTH
    depth = len(decoder.attentions)
    config.adapter_layers = _count(
        "adapter_layers", config.adapter_layers, 1, depth, " (the model's softmax-attention layers)"
    )
    config.adapter_len = _count("adapter_len", config.adapter_len, 1, context, " (the model's context length)")
    return [
        PromptPlan(decoder, index, attention, decoder.attention_name, config.adapter_len)
        for index, attention in list(decoder.attentions.items())[-config.adapter_layers :]
    ]


def task_name(config: PeftConfig) -> str:
    """PEFT holds the task type as text or as an enum. It is empty if there is none."""
    return getattr(config.task_type, "value", config.task_type) or ""


def head_names(config: AdaptionPromptConfig) -> list[str]:
    """The output heads that PEFT trains and saves for this task type."""
    return HEAD_NAMES.get(task_name(config), [])


def has_extra_modules(config: AdaptionPromptConfig) -> bool:
    """Whether the adapter trains anything besides its parts and its task's head."""
    return bool(config.trainable_token_indices or set(config.modules_to_save or ()) - set(head_names(config)))


def _count(field: str, value: object, least: int, limit: int, what: str) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= limit:
        raise AdapterError(f"{field} must be a whole number from {least} to {limit}{what}, not {value!r}.")
    return int(value)


def _check_size(field: str, value: object) -> None:
    if not isinstance(value, (int, float)) or not FP32.tiny <= value <= FP32.max:
        raise AdapterError(f"{field} must be a positive number that fits in fp32, not {value!r}.")


def _check_step_size(field: str, value: float) -> None:
    _check_size(field, value)
    if math.frexp(value)[0] != 0.5:
        raise AdapterError(f"{field} must be a power of two, so that saving is exact, not {value!r}.")
