"""A tensor's name in a file, in a model's state dict, and in the bare model."""

import re

from torch import nn

from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.models.decoder import SLOT

PEFT_PREFIX = "base_model.model."
_HIDDEN_FROM_STATE_DICTS = re.compile(r"(?<![^.])(_fsdp_wrapped_module|_checkpoint_wrapped_module)(\.|$)")
_COMPILED = re.compile(r"(?<![^.])_orig_mod\.")
_PEFT_MODELS = re.compile(r"^(base_model\.model\.)+")
_WRAPPED_BASE = re.compile(r"\.(original_module|(token_adapter\.)?base_layer)(?=\.)")
_OF_A_PART = re.compile(rf"\.{SLOT}\w*\.adapters\.")
_WITHIN_A_LAYER = re.compile(r"(?:.*\.)?(\d+\..*)")


def plain_key(key: str) -> str:
    """The name that the tensor would have in the bare model."""
    return _PEFT_MODELS.sub("", without_inner_modules(key))


def without_inner_modules(key: str) -> str:
    return _WRAPPED_BASE.sub("", _COMPILED.sub("", _HIDDEN_FROM_STATE_DICTS.sub("", key)))


def is_of_a_part(key: str) -> bool:
    """For a key in a model's state dict."""
    return _OF_A_PART.search(key) is not None


def is_wrapped_base(key: str) -> bool:
    """Whether the key names the base's own tensor, beside an adapter's copy or layer."""
    return _WRAPPED_BASE.search(key) is not None


def stable_key(key: str) -> str:
    """The end of a plain key, from the layer's index on. What comes before differs between releases and classes."""
    found = _WITHIN_A_LAYER.fullmatch(key)
    return found[1] if found else ".".join(key.split(".")[-2:])


class Paths:
    """The prefix of each module's keys in the model's state dict."""

    def __init__(self, model: nn.Module) -> None:
        self._paths = {module: path for path, module in model.named_modules()}

    def __getitem__(self, module: nn.Module) -> str:
        if module not in self._paths:
            raise AdapterError(f"A {type(module).__name__} that the adapter needs has been taken out of the model.")
        return _HIDDEN_FROM_STATE_DICTS.sub("", self._paths[module]).rstrip(".")
