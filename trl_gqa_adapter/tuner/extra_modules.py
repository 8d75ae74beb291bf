"""`modules_to_save` and trainable tokens, which live in PEFT's own wrappers. Their methods vary between releases."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import other
from torch import nn

from trl_gqa_adapter.errors import AdapterError, installed_version
from trl_gqa_adapter.models.decoder import Decoder
from trl_gqa_adapter.tuner.config import AdaptionPromptConfig, head_names
from trl_gqa_adapter.tuner.layer import AdaptionLayer, as_names
from trl_gqa_adapter.tuner.part import PartPlan

Wrapper = Any  # a ModulesToSaveWrapper or a TrainableTokensWrapper
WRAPPER_CLASS = getattr(other, "AuxiliaryTrainingWrapper", other.ModulesToSaveWrapper)
# Before peft 0.16, only a PeftModel can make the wrappers.
CAN_WRAP_ANY_MODEL = hasattr(other, "set_additional_trainable_modules")


def modules_named(model: nn.Module, name: str) -> list[tuple[str, nn.Module]]:
    modules = model.named_modules(remove_duplicate=False)
    return [(path, module) for path, module in modules if f".{path}".endswith(f".{name}")]


def check_extra_modules(model: nn.Module, config: AdaptionPromptConfig, decoder: Decoder) -> None:
    if isinstance(config.modules_to_save, str):
        raise AdapterError(f"modules_to_save must be a list of names, such as [{config.modules_to_save!r}].")
    attentions = set(decoder.attentions.values())
    for name in set(config.modules_to_save or ()) - set(head_names(config)):
        matches = [module for _, module in modules_named(model, name)]
        if not matches:
            raise AdapterError(f"modules_to_save names {name!r}, but the model has no such module.")
        if any(attentions.intersection(module.modules()) for module in matches):
            raise AdapterError(f"modules_to_save cannot copy {name!r}, which holds an attention layer. Name its parts.")
        if any(map(other_methods_layers, matches)):
            raise AdapterError(f"modules_to_save cannot copy {name!r}, which holds another adapter. Merge that first.")
    tokens = config.trainable_token_indices
    if tokens and not hasattr(other, "TrainableTokensWrapper"):
        raise AdapterError(f"trainable_token_indices needs peft 0.15 or later, not {installed_version('peft')}.")
    for name in tokens if isinstance(tokens, dict) else ():
        if not modules_named(model, name):
            raise AdapterError(f"trainable_token_indices names {name!r}, but the model has no such module.")


def outside_saved_modules(model: nn.Module, config: AdaptionPromptConfig, parts: list[PartPlan]) -> list[PartPlan]:
    """A module that trains whole needs no part. PEFT would copy one along with the module, out of our reach."""
    names = config.modules_to_save or []
    whole = {each for name in names for _, module in modules_named(model, name) for each in module.modules()}
    parts = [part for part in parts if part.host not in whole]
    hosts = {part.host for part in parts}
    for path, module in model.named_modules() if names else ():
        is_copied = path.endswith(tuple(names))  # most releases of PEFT take "norm" to name input_layernorm too
        if is_copied and any(each in hosts or "adaption" in each._modules for each in module.modules()):
            raise AdapterError(
                f"modules_to_save would copy {path}, which an adapter scales. If that was not meant, give a longer "
                "name, such as 'model.norm' for 'norm'."
            )
    return parts


def other_methods_layers(model: nn.Module) -> list[Any]:
    """The layers of LoRA and its kin."""
    layers = [m for m in model.modules() if isinstance(m, BaseTunerLayer) and not isinstance(m, AdaptionLayer)]
    token_layers = {token_layer(wrapper) for wrapper in wrappers_in(model)} if layers else set()
    return [layer for layer in layers if layer not in token_layers]


def wrappers_in(model: nn.Module) -> list[Wrapper]:
    return [module for module in model.modules() if isinstance(module, WRAPPER_CLASS)]


def token_layer(wrapper: Wrapper) -> Any:
    """The layer that holds a wrapper's trainable rows, or None if the wrapper holds whole copies."""
    return wrapper._modules.get("token_adapter")


def original_module(wrapper: Wrapper) -> nn.Module:
    module: nn.Module = wrapper.original_module if token_layer(wrapper) is None else token_layer(wrapper).base_layer
    return module


def adapter_names(wrapper: Wrapper) -> set[str]:
    return set(wrapper._adapters if hasattr(wrapper, "_adapters") else wrapper.modules_to_save)


def adapter_parameters(holder: nn.Module, name: str) -> list[nn.Parameter]:
    """What a wrapper, or a layer of another method, holds for one adapter."""
    by_adapter = (m for m in holder.modules() if isinstance(m, (nn.ModuleDict, nn.ParameterDict)) and name in m)
    entries = (entry[name] for entry in by_adapter)
    return [p for entry in entries for p in (entry.parameters() if isinstance(entry, nn.Module) else [entry])]


def wrap(model: Any, config: AdaptionPromptConfig, name: str) -> None:
    if CAN_WRAP_ANY_MODEL:
        other.set_additional_trainable_modules(model, config, model.config.to_dict(), name)


def point_at(wrapper: Wrapper, names: list[str], enabled: bool) -> None:
    """Make the wrapper use the copy of the first of these adapters that has one, or else the original module."""
    own = [name for name in names if name in adapter_names(wrapper)]
    if own:
        wrapper.set_adapter(own[0])
        wrapper.enable_adapters(enabled)
    elif hasattr(wrapper, "check_set_adapter"):  # each of these releases has its own way to point at no adapter
        wrapper.enable_adapters(enabled)
        other._set_adapter(wrapper, "")
    else:
        wrapper.enable_adapters(False)


def delete_from(wrapper: Wrapper, name: str) -> None:
    """Take one adapter out of a wrapper that holds others."""
    heir = min(adapter_names(wrapper) - {name})
    wrapper.set_adapter(heir)
    if hasattr(type(wrapper), "delete_adapter"):
        wrapper.delete_adapter(name, new_active_adapters=[heir])
        return
    if token_layer(wrapper) is None:
        del wrapper.modules_to_save[name]
    else:
        token_layer(wrapper).delete_adapter(name)
    getattr(wrapper, "_adapters", set()).discard(name)


def running_modules(wrappers: list[Wrapper]) -> dict[Wrapper, nn.Module]:
    """For each wrapper, a plain module that computes what it does now."""
    found: dict[Wrapper, nn.Module] = {}
    merged: dict[int, nn.Parameter] = {}
    for wrapper in wrappers:
        active = [] if wrapper.disable_adapters else as_names(wrapper.active_adapter)
        found[wrapper] = module_for(wrapper, active, merged)
    return found


def module_for(wrapper: Wrapper, names: list[str], merged: dict[int, nn.Parameter]) -> nn.Module:
    """What the wrapper computes for these adapters. `merged` is by the base's weight, so that tied tables stay tied."""
    names, original = [name for name in names if name in adapter_names(wrapper)], original_module(wrapper)
    if not names:
        return original
    if token_layer(wrapper) is None:
        module: nn.Module = wrapper.modules_to_save[names[0]]
        return module
    if id(original.weight) not in merged:
        weight = token_layer(wrapper).get_merged_weights(names).detach()
        merged[id(original.weight)] = nn.Parameter(weight, requires_grad=False)
    return copy.deepcopy(original, dict(merged))


def replace_modules(model: nn.Module, replacements: dict[nn.Module, nn.Module]) -> None:
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            if child in replacements:
                parent._modules[name] = replacements[child]


@contextmanager
def keeping_requires_grad(model: nn.Module) -> Iterator[None]:
    """PEFT's wrappers freeze and unfreeze weights, the base's too, whenever they are switched."""
    before = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    yield
    for parameter, requires_grad in before:
        if parameter.requires_grad != requires_grad:
            parameter.requires_grad_(requires_grad)


@contextmanager
def without_own_saving(wrappers: list[Wrapper]) -> Iterator[None]:
    """A wrapper asks its copy for a state dict. Under FSDP1 that waits for the other ranks, while only one saves."""
    for wrapper in wrappers:
        wrapper.adapter_state_dict = lambda *args, **kwargs: {}
    try:
        yield
    finally:
        for wrapper in wrappers:
            del wrapper.adapter_state_dict
