"""Describes the adapters that another one is stacked on, and checks that a model runs those that a file asks for."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.models.history import location_of
from trl_gqa_adapter.models.shards import is_dtensor
from trl_gqa_adapter.tuner.config import PeftConfig, is_prompt_config
from trl_gqa_adapter.tuner.extra_modules import adapter_parameters, other_methods_layers
from trl_gqa_adapter.tuner.peft_tuner import inner_model
from trl_gqa_adapter.tuner.record import Record, record_of, records_in


@dataclass
class LowerAdapter:
    """How a saved adapter names one that it was trained over."""

    peft_type: str
    name: str
    source: str | None
    fingerprints: list[str]  # none if the values could not be read

    def __str__(self) -> str:
        return f"the {self.peft_type} adapter {self.name!r}" + (f" from {self.source}" if self.source else "")

    def matches(self, other: "LowerAdapter") -> bool:
        if self.fingerprints and other.fingerprints:
            return bool(set(self.fingerprints) & set(other.fingerprints))
        return self.peft_type == other.peft_type


def fingerprints(tensors: Iterable[Tensor]) -> list[str]:
    """Hashes of the values rounded to bf16 and to fp16, so that one still matches after a load in either.

    The order of the tensors does not count, since it differs between releases.
    """
    tensors = list(tensors)
    if not tensors or any(each.is_meta or not each.numel() or is_dtensor(each) for each in tensors):
        return []

    def digest(data: bytes) -> bytes:
        return hashlib.sha256(data).digest()[:8]

    found = []
    for dtype in (torch.bfloat16, torch.float16):
        bits = (each.detach().to("cpu", dtype).view(torch.int16).numpy().tobytes() for each in tensors)
        found.append(digest(b"".join(sorted(map(digest, bits)))).hex())
    return found


def adapters_below(model: nn.Module, config: PeftConfig) -> list[LowerAdapter]:
    """What runs in the model that an adapter with this config is stacked on, or would be."""
    if is_prompt_config(config):
        return other_methods_in(inner_model(model))
    found: list[LowerAdapter] = []
    for record in records_in(model):
        found += record.below.values() if record.is_covered else own_adapters_in(model, record)
    return found


def check_adapters_below(model: nn.Module, config: PeftConfig, wanted: list[LowerAdapter]) -> None:
    found = adapters_below(model, config) if wanted else []
    for lower in wanted:
        if not any(map(lower.matches, found)):
            has = f"runs {' and '.join(map(str, found))}, with other values" if found else "does not run it"
            raise AdapterError(
                f"This adapter was trained over {lower}, but the model {has}. Load that one first, and then this one "
                "with PeftModel.from_pretrained(model, ...). docs/stacking.md covers a base that has it merged in."
            )


def own_adapters_in(model: nn.Module, record: Record) -> list[LowerAdapter]:
    found = []
    for adapter in record.running_adapters():
        values = (value * part.step_size(name) for part in adapter.parts for name, value in part.named_parameters())
        source = _source(model, adapter.plan.config)
        found.append(LowerAdapter("ADAPTION_PROMPT", adapter.name, source, fingerprints(values)))
    return found


def other_methods_in(model: nn.Module) -> list[LowerAdapter]:
    configs, record = getattr(model, "peft_config", {}), record_of(model)
    running: dict[str, list[nn.Parameter]] = {}
    for layer in other_methods_layers(model):
        for name in () if layer.disable_adapters else layer.active_adapters:
            if parameters := adapter_parameters(layer, name):
                running.setdefault(name, []).extend(parameters)
    if getattr(model, "_is_prompt_learning", False):  # it has no layers, and is saved in another form than it runs in
        running[str(model.active_adapter)] = []
    found = []
    for name, parameters in running.items():
        config, known = configs.get(name), record and record.below.get(name)
        peft_type = str(getattr(config.peft_type, "value", config.peft_type)) if config else "PEFT"
        found.append(known or LowerAdapter(peft_type, name, _source(model, config), fingerprints(parameters)))
    return found


def _source(model: nn.Module, config: object) -> str | None:
    location = location_of(model, config)
    return None if location is None else str(location)
