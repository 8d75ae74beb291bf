"""Finds a model's text decoder and its softmax-attention layers, or says why the model is not supported."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType

from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from trl_gqa_adapter.errors import AdapterError, UnsupportedModelError, installed_version
from trl_gqa_adapter.models.families import (
    FAMILIES,
    HOOK_SEAM_TYPES,
    MODELING_MODULES,
    MULTIMODAL_TYPES,
    KeySource,
    modeling_module,
)

SLOT = "adaption"  # begins the name of each child that we add to a module of the base
ATTENTION_NAMES = ("self_attn", "attention", "attn", "mixer")
SOFTMAX_CLASS = re.compile("(?!.*(Linear|Lightning|Delta|Mamba)).*(Attention|Attn|MLA)")
HOW_TO_REGISTER = "Call trl_gqa_adapter.register_model_type(model) to check this model and add it, or use LoRA."


@dataclass
class Decoder:
    config: PretrainedConfig  # of the text model
    backbone: nn.Module  # the outermost module that PEFT and TRL never step around by calling `.forward`
    owner: nn.Module  # the module that loops over the layers
    layers: nn.ModuleList
    attention_name: str
    attentions: dict[int, nn.Module]  # by layer index

    @property
    def modeling_module(self) -> ModuleType:
        """The module whose attention step the layers use. A subclass may borrow its parent's."""
        classes = type(next(iter(self.attentions.values()))).__mro__
        modules = [sys.modules[cls.__module__] for cls in classes if cls.__module__ in sys.modules]
        with_seam = (m for m in modules if hasattr(m, "ALL_ATTENTION_FUNCTIONS") or hasattr(m, "apply_rotary_pos_emb"))
        return next(with_seam, modules[0])

    @property
    def has_dispatch(self) -> bool:
        return hasattr(self.modeling_module, "ALL_ATTENTION_FUNCTIONS")

    @property
    def key_source(self) -> KeySource:
        """Remote code can reuse a listed type's name for other layers, and only the probe assumes nothing."""
        model_type = self.config.model_type
        return FAMILIES[model_type] if self.modeling_module.__name__ == modeling_module(model_type) else KeySource.PROBE


def model_types(model: object) -> tuple[str, str]:
    """The type of the model, and that of its text decoder."""
    config = getattr(model, "config", None)
    outer = getattr(config, "model_type", None) or type(model).__name__
    return outer, getattr(getattr(config, "text_config", None), "model_type", outer)


def find_supported_decoder(model: nn.Module) -> Decoder:
    outer, text = model_types(model)
    if text not in FAMILIES or (outer != text and outer not in MULTIMODAL_TYPES):
        inside = "" if outer == text else f"with a {text!r} decoder, "
        reason = f"{inside}it is not among the types tested against the formula (docs/models.md)"
        raise UnsupportedModelError(outer, reason, HOW_TO_REGISTER)
    decoder = find_decoder(model)
    if (source := decoder.modeling_module.__name__) not in MODELING_MODULES:
        raise UnsupportedModelError(outer, f"its attention comes from {source}, which is untested", HOW_TO_REGISTER)
    if not decoder.has_dispatch and text not in HOOK_SEAM_TYPES:
        reason = f"its attention layers have no dispatch in transformers {installed_version('transformers')}"
        raise UnsupportedModelError(text, reason, "Upgrade transformers, or use LoRA.")
    return decoder


def check_not_tensor_parallel(model: object) -> None:
    """Each rank would see only its own heads, and their share of the gradient."""
    if (getattr(model, "_tp_size", None) or 1) > 1:
        raise AdapterError("Adaption prompts do not support transformers' tensor parallelism. Load without tp_plan.")


def find_decoder(model: nn.Module) -> Decoder:
    outer, text = model_types(model)
    found = [
        (path, owner, layers, name, attentions)
        for path, owner in model.named_modules()
        if getattr(vars(owner).get("config"), "model_type", None) == text
        for layers in owner.children()
        if isinstance(layers, nn.ModuleList)
        for name in ATTENTION_NAMES
        if (attentions := _softmax_attentions(layers, name))
    ]
    if len(found) != 1:
        reason = f"found {len(found)} stacks of softmax-attention layers in it, where one is needed"
        raise UnsupportedModelError(outer, reason)
    path, owner, layers, name, attentions = found[0]
    if getattr(owner.config, "num_kv_shared_layers", 0):
        raise UnsupportedModelError(outer, "some of its layers use keys shared from another layer")
    if any("indexer" in part for attention in attentions.values() for part, _ in attention.named_modules()):
        raise UnsupportedModelError(outer, "a sparse indexer picks the keys that each token reads")
    parts = path.split(".")
    above = (model.get_submodule(".".join(parts[:depth])) for depth in range(1, len(parts)))
    backbone = next((m for m in above if isinstance(m, PreTrainedModel) and m.base_model is m), owner)
    return Decoder(owner.config, backbone, owner, layers, name, attentions)


def _softmax_attentions(layers: nn.ModuleList, name: str) -> dict[int, nn.Module]:
    children = {index: getattr(layer, name, None) for index, layer in enumerate(layers)}
    modules = {index: unwrapped(child) for index, child in children.items() if isinstance(child, nn.Module)}
    return {index: module for index, module in modules.items() if SOFTMAX_CLASS.match(_class_names(module))}


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside torch's checkpoint and FSDP1 wrappers, if it is in any."""
    inner = module._modules.get("_checkpoint_wrapped_module") or module._modules.get("_fsdp_wrapped_module")
    return module if inner is None else unwrapped(inner)


def base_of(module: nn.Module) -> nn.Module:
    """The base's own module, inside any wrappers of PEFT's or torch's."""
    inner = unwrapped(module)._modules.get("base_layer") or unwrapped(module)._modules.get("original_module")
    return unwrapped(module) if inner is None else base_of(inner)


def base_children(module: nn.Module) -> dict[str, nn.Module]:
    """By name, without those that hold adapters of ours."""
    children = module._modules.items()
    return {name: child for name, child in children if child is not None and not name.startswith(SLOT)}


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Each module gets its own mode back afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, training in modes:
            module.training = training


def _class_names(module: object) -> str:
    """With its ancestors', since a subclass can be named anything."""
    return " ".join(cls.__name__ for cls in type(module).__mro__)
