"""Checks a config against a model and works out what to add, without changing either."""

import copy
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from torch import nn

from trl_gqa_adapter.adapter.config import LlamaAdapterConfig, head_names
from trl_gqa_adapter.adapter.decoder import Decoder, find_supported_decoder
from trl_gqa_adapter.errors import AdapterError

SPARED_LOWEST_LAYERS = 2
FALLBACK_CONTEXT_LENGTH = 2**16


@dataclass
class Plan:
    config: Any  # a copy with the defaults filled in: the user's own may go on to serve another model
    decoder: Decoder

    @property
    def attentions(self) -> dict[int, Any]:
        return dict(list(self.decoder.attentions.items())[-self.config.adapter_layers :])

    def shapes(self, index: int) -> dict[str, tuple[int, ...]]:
        text = self.decoder.config
        heads = getattr(self.decoder.attentions[index], "num_heads", None) or text.num_attention_heads
        gates = heads if getattr(self.config, "gate", None) == "per_head" else 1
        return {"adaption_prompt": (1, self.config.adapter_len, text.hidden_size), "adaption_gate": (gates,)}


def make_plan(model: nn.Module, config: Any) -> Plan:
    decoder = find_supported_decoder(model)
    if (getattr(model, "_tp_size", None) or 1) > 1:  # each rank would see only its own heads' share of the gradient
        raise AdapterError("Adaption prompts do not support tensor parallelism. Load the model without tp_plan.")
    config = copy.deepcopy(config)
    depth = len(decoder.attentions)
    if isinstance(config, LlamaAdapterConfig):
        config.check_fields()
        if config.adapter_layers is None:
            config.adapter_layers = sum(index >= SPARED_LOWEST_LAYERS for index in decoder.attentions) or 1
    context = getattr(decoder.config, "max_position_embeddings", None) or FALLBACK_CONTEXT_LENGTH
    config.adapter_layers = _count(config, "adapter_layers", depth, "the model's softmax-attention layers")
    config.adapter_len = _count(config, "adapter_len", context, "the model's context length")
    if config.target_modules not in (None, decoder.attention_name):
        raise AdapterError(
            f"target_modules names the attention module, which is {decoder.attention_name!r} in this model, not "
            f"{config.target_modules!r}. Leave it out."
        )
    config.target_modules = decoder.attention_name
    _check_modules_to_save(model, config, decoder)
    config.modules_to_save = list(dict.fromkeys([*(config.modules_to_save or ()), *head_names(config)])) or None
    return Plan(config, decoder)


def modules_named(model: nn.Module, name: str) -> list[tuple[str, nn.Module]]:
    modules = model.named_modules(remove_duplicate=False)
    return [(path, module) for path, module in modules if f".{path}".endswith(f".{name}")]


def _count(config: Any, field: str, limit: int, what: str) -> int:
    value = getattr(config, field)
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= limit:
        raise AdapterError(f"{field} must be a whole number from 1 to {limit} ({what}), not {value!r}.")
    return int(value)


def _check_modules_to_save(model: nn.Module, config: Any, decoder: Decoder) -> None:
    if isinstance(config.modules_to_save, str):
        raise AdapterError(f"modules_to_save must be a list of names, such as [{config.modules_to_save!r}].")
    attentions = set(decoder.attentions.values())
    for name in set(config.modules_to_save or ()) - set(head_names(config)):
        matches = [module for _, module in modules_named(model, name)]
        if not matches:
            raise AdapterError(f"modules_to_save names {name!r}, but the model has no such module.")
        if any(attentions.intersection(module.modules()) for module in matches):
            raise AdapterError(f"modules_to_save cannot copy {name!r}, which holds an attention layer. Name its parts.")
    tokens = config.trainable_token_indices
    for name in tokens if isinstance(tokens, dict) else ():
        if not modules_named(model, name):
            raise AdapterError(f"trainable_token_indices names {name!r}, but the model has no such module.")
