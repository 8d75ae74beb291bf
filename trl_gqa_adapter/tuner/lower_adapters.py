"""Makes the adapters that a model already has into a piece of the base, for the adapter that is stacked on them."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trl_gqa_adapter.models.base_weights import execution_device
from trl_gqa_adapter.models.shards import is_dtensor
from trl_gqa_adapter.tuner.extra_modules import Wrapper, replace_modules, running_modules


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


class PinnedModules:
    """Swaps a lower adapter's wrappers for the modules that they run, until `release`.

    PEFT switches, trains and saves every wrapper in a model by the adapter's name alone, whoever made it.
    """

    def __init__(self) -> None:
        self.wrappers: dict[nn.Module, Wrapper] = {}  # by the module that stands in
        self.has_untied = False

    def pin(self, model: Any, wrappers: list[Wrapper]) -> None:
        if not wrappers:
            return
        stand_ins = running_modules(wrappers)
        replace_modules(model, stand_ins)
        self.wrappers = {module: wrapper for wrapper, module in stand_ins.items()}
        head = model.get_output_embeddings()
        if head is not None and getattr(model.config, "tie_word_embeddings", False):
            self.has_untied = head.weight is not model.get_input_embeddings().weight
            model.config.tie_word_embeddings = not self.has_untied  # or tie_weights() would overwrite a trained copy

    def release(self, model: Any) -> None:
        for module, wrapper in self.wrappers.items():
            if not any(parameter.is_meta for parameter in wrapper.parameters()):
                wrapper.to(execution_device(module))  # the model may have moved without it
        replace_modules(model, self.wrappers)
        if self.has_untied:
            model.config.tie_word_embeddings = True
        self.wrappers, self.has_untied = {}, False
