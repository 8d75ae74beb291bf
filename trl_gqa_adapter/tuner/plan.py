"""Checks a config against a model and works out what to add, without changing either."""

import copy
from dataclasses import dataclass

from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from trl_gqa_adapter.attention.fixed_prompts import FixedPrompts
from trl_gqa_adapter.errors import AdapterError, installed_version
from trl_gqa_adapter.models.decoder import SLOT, Decoder, check_not_tensor_parallel, find_supported_decoder
from trl_gqa_adapter.parts.part import Part, PartPlan
from trl_gqa_adapter.parts.scale import has_scales
from trl_gqa_adapter.tuner.config import AdaptionPromptConfig, OwnConfig, head_names, plan_prompts
from trl_gqa_adapter.tuner.extra_modules import check_extra_modules, other_methods_layers, outside_saved_modules

PENDING = "_plan"  # an attribute of a plan's config, from `as_argument` until the adapter is added


@dataclass
class Plan:
    config: AdaptionPromptConfig  # a copy with the defaults filled in: the user's own may go on to serve another model
    decoder: Decoder
    parts: list[PartPlan]
    is_for_a_file: bool  # which will overwrite the parts' first values

    @property
    def is_plain(self) -> bool:
        """Whether stock PEFT takes this config too, so that scripts count on how it behaves there."""
        return not isinstance(self.config, OwnConfig)

    def as_argument(self) -> AdaptionPromptConfig:
        """The config, with this plan on it. PEFT passes nothing else on to the tuner that is to carry the plan out."""
        vars(self.config)[PENDING] = self
        return self.config

    def build_parts(self) -> list[Part]:
        vars(self.config).pop(PENDING, None)
        return [part.build(self.is_for_a_file) for part in self.parts]


def make_plan(model: nn.Module, config: AdaptionPromptConfig, is_for_a_file: bool = False) -> Plan:
    pending: Plan | None = vars(config).get(PENDING)
    if pending is not None:
        config.modules_to_save = _with_heads(config)  # a classifier's PeftModel lists its head again
        return pending
    decoder = find_supported_decoder(model)
    check_not_tensor_parallel(model)
    if any(isinstance(getattr(attention, SLOT, None), FixedPrompts) for attention in decoder.attentions.values()):
        raise AdapterError(
            "This model was exported with prompts, and takes no more. Use LoRA, or go on from the adapter."
        )
    config = copy.deepcopy(config)
    if isinstance(config, OwnConfig):
        config.check_fields()
        parts = config.plan_parts(decoder)
    else:
        parts = [*plan_prompts(config, decoder)]
    if config.target_modules not in (None, decoder.attention_name):
        raise AdapterError(
            f"target_modules names the attention module, which is {decoder.attention_name!r} in this model, not "
            f"{config.target_modules!r}. Leave it out."
        )
    config.target_modules = decoder.attention_name
    check_extra_modules(model, config, decoder)
    config.modules_to_save = _with_heads(config)
    parts = outside_saved_modules(model, config, parts)
    _check_not_shared(decoder, parts)
    if other_methods_layers(model):
        check_can_share_projections(parts)
    return Plan(config, decoder, parts, is_for_a_file)


def _with_heads(config: AdaptionPromptConfig) -> list[str] | None:
    return list(dict.fromkeys([*(config.modules_to_save or ()), *head_names(config)])) or None


def check_can_share_projections(parts: list[PartPlan]) -> None:
    """With LoRA or another method that wraps them."""
    if has_scales(parts) and not hasattr(BaseTunerLayer, "get_base_layer"):
        raise AdapterError(
            f"On peft {installed_version('peft')}, LoRA replaces a projection instead of wrapping it, so it cannot "
            "share a model with a LlamaAdapterV2Config. Upgrade to peft 0.7 or later."
        )


def _check_not_shared(decoder: Decoder, parts: list[PartPlan]) -> None:
    """A file has each part under its layer's index, and a module can hold only one layer's."""
    indices: dict[nn.Module, list[int]] = {part.host: [] for part in parts}
    for index, layer in enumerate(decoder.layers):
        for host in indices.keys() & layer.modules():
            indices[host].append(index)
    for part in parts:
        if len(shared := indices[part.host]) > 1:
            raise AdapterError(f"Layers {shared} share one {part.path}. Give each a copy of its own, or use LoRA.")
    if len({(part.host, part.slot) for part in parts}) < len(parts):
        raise AdapterError("The config puts two parts of one kind on one module, which can hold only one.")
