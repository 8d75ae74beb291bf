"""Extras: the modules that PEFT puts around one of the base's, to hold `modules_to_save` copies or trainable tokens.

Their methods vary between releases.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import other
from torch import nn
from transformers import PreTrainedModel

from trl_gqa_adapter.errors import AdapterError, installed_version
from trl_gqa_adapter.models.decoder import SLOT, Decoder
from trl_gqa_adapter.parts.layer import AdaptionLayer, as_names
from trl_gqa_adapter.parts.part import PartPlan
from trl_gqa_adapter.tuner.config import AdaptionPromptConfig, head_names

Extra = Any  # a ModulesToSaveWrapper or a TrainableTokensWrapper
EXTRA_CLASS = getattr(other, "AuxiliaryTrainingWrapper", other.ModulesToSaveWrapper)
# Before peft 0.16, only a PeftModel can make the extras.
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
        if is_copied and any(each in hosts or SLOT in each._modules for each in module.modules()):
            raise AdapterError(
                f"modules_to_save would copy {path}, which an adapter scales. If that was not meant, give a longer "
                "name, such as 'model.norm' for 'norm'."
            )
    return parts


def other_methods_layers(model: nn.Module) -> list[BaseTunerLayer]:
    """The layers of LoRA and its kin."""
    layers = [m for m in model.modules() if isinstance(m, BaseTunerLayer) and not isinstance(m, AdaptionLayer)]
    token_layers = {token_layer(extra) for extra in extras_in(model)} if layers else set()
    return [layer for layer in layers if layer not in token_layers]


def extras_in(model: nn.Module) -> list[Extra]:
    return [module for module in model.modules() if isinstance(module, EXTRA_CLASS)]


def token_layer(extra: Extra) -> BaseTunerLayer:
    """The layer that holds an extra's trainable rows, or None if the extra holds whole copies."""
    return extra._modules.get("token_adapter")


def original_module(extra: Extra) -> nn.Module:
    module: nn.Module = extra.original_module if token_layer(extra) is None else token_layer(extra).base_layer
    return module


def adapter_names(extra: Extra) -> set[str]:
    return set(extra._adapters if hasattr(extra, "_adapters") else extra.modules_to_save)


def adapter_parameters(holder: nn.Module, name: str) -> list[nn.Parameter]:
    """What an extra, or a layer of another method, holds for one adapter."""
    by_adapter = (m for m in holder.modules() if isinstance(m, (nn.ModuleDict, nn.ParameterDict)) and name in m)
    entries = (entry[name] for entry in by_adapter)
    return [p for entry in entries for p in (entry.parameters() if isinstance(entry, nn.Module) else [entry])]


def wrap(model: PreTrainedModel, config: AdaptionPromptConfig, name: str) -> None:
    if CAN_WRAP_ANY_MODEL:
        other.set_additional_trainable_modules(model, config, model.config.to_dict(), name)


def point_at(extra: Extra, names: list[str], enabled: bool) -> None:
    """Make the extra use the copy of the first of these adapters that has one, or else the original module."""
    own = [name for name in names if name in adapter_names(extra)]
    if own:
        extra.set_adapter(own[0])
        extra.enable_adapters(enabled)
    elif hasattr(extra, "check_set_adapter"):  # each of these releases has its own way to point at no adapter
        extra.enable_adapters(enabled)
        other._set_adapter(extra, "")
    else:
        extra.enable_adapters(False)


def delete_from(extra: Extra, name: str) -> None:
    """Take one adapter out of an extra that holds others."""
    heir = min(adapter_names(extra) - {name})
    extra.set_adapter(heir)
    if hasattr(type(extra), "delete_adapter"):
        extra.delete_adapter(name, new_active_adapters=[heir])
        return
    if token_layer(extra) is None:
        del extra.modules_to_save[name]
    else:
        token_layer(extra).delete_adapter(name)
    getattr(extra, "_adapters", set()).discard(name)


def running_modules(extras: list[Extra]) -> dict[Extra, nn.Module]:
    """For each extra, a plain module that computes what it does now."""
    found: dict[Extra, nn.Module] = {}
    merged: dict[int, nn.Parameter] = {}
    for extra in extras:
        active = [] if extra.disable_adapters else as_names(extra.active_adapter)
        found[extra] = module_for(extra, active, merged)
    return found


def module_for(extra: Extra, names: list[str], merged: dict[int, nn.Parameter]) -> nn.Module:
    """What the extra computes for these adapters. `merged` is by the base's weight, so that tied tables stay tied."""
    names, original = [name for name in names if name in adapter_names(extra)], original_module(extra)
    if not names:
        return original
    if token_layer(extra) is None:
        module: nn.Module = extra.modules_to_save[names[0]]
        return module
    if id(original.weight) not in merged:
        weight = token_layer(extra).get_merged_weights(names).detach()
        merged[id(original.weight)] = nn.Parameter(weight, requires_grad=False)
    return copy.deepcopy(original, dict(merged))


def replace_modules(model: nn.Module, replacements: dict[nn.Module, nn.Module]) -> None:
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            if child in replacements:
                parent._modules[name] = replacements[child]


def saved_requires_grad(parameters: Iterable[nn.Parameter]) -> Callable[[], None]:
    """Returns the function that puts these flags back."""
    before = [(parameter, parameter.requires_grad) for parameter in parameters]

    def restore() -> None:
        for parameter, requires_grad in before:
            if parameter.requires_grad != requires_grad:
                parameter.requires_grad_(requires_grad)

    return restore


@contextmanager
def keeping_requires_grad(model: nn.Module) -> Iterator[None]:
    """Extras freeze and unfreeze weights, the base's too, whenever they are switched."""
    restore = saved_requires_grad(model.parameters())
    yield
    restore()


@contextmanager
def without_own_saving(extras: list[Extra]) -> Iterator[None]:
    """An extra asks its copy for a state dict. Under FSDP1 that waits for the other ranks, while only one saves."""
    for extra in extras:
        extra.adapter_state_dict = lambda *args, **kwargs: {}
    try:
        yield
    finally:
        for extra in extras:
            del extra.adapter_state_dict
