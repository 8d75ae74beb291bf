"""Every difference between releases of torch, transformers and peft that is not a seam of its own.

Each is found by looking for the feature, never by a version number.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from trl_gqa_adapter.errors import AdapterError, installed_version, missing_seam

# peft is imported inside the functions: the attention patch loads this module while peft may be halfway imported.

is_compiling: Callable[[], bool] = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling


def tuner_registry() -> Any:
    from peft import peft_model

    for name in ("PEFT_TYPE_TO_TUNER_MAPPING", "PEFT_TYPE_TO_MODEL_MAPPING"):
        if hasattr(peft_model, name):
            return getattr(peft_model, name)
    raise missing_seam("peft", "peft.peft_model.PEFT_TYPE_TO_TUNER_MAPPING")


def check_extra_modules_supported(config: Any, in_peft_model: bool) -> None:
    from peft.utils import other

    release = f"peft {installed_version('peft')}"
    if config.trainable_token_indices and not hasattr(other, "TrainableTokensWrapper"):
        raise AdapterError(f"trainable_token_indices needs peft 0.15 or later, and this is {release}.")
    has_extras = config.modules_to_save or config.trainable_token_indices
    if has_extras and not in_peft_model and not hasattr(other, "set_additional_trainable_modules"):
        raise AdapterError(f"On {release}, modules_to_save needs get_peft_model or PeftModel.from_pretrained.")


def wrap_extra_modules(model: Any, config: Any, adapter_name: str) -> None:
    """Set up `modules_to_save` and trainable tokens. Before peft 0.16, `PeftModel` does so itself."""
    from peft.utils import other

    if hasattr(other, "set_additional_trainable_modules"):
        other.set_additional_trainable_modules(model, config, model.config.to_dict(), adapter_name)


def extra_module_wrappers(model: nn.Module) -> list[tuple[str, Any]]:
    from peft.utils import other

    wrapper = getattr(other, "AuxiliaryTrainingWrapper", other.ModulesToSaveWrapper)
    return [(name, module) for name, module in model.named_modules() if isinstance(module, wrapper)]


def wrapper_adapters(wrapper: Any) -> set[str]:
    return set(wrapper._adapters if hasattr(wrapper, "_adapters") else wrapper.modules_to_save)


def point_wrapper_at(wrapper: Any, adapter_names: list[str], enabled: bool) -> None:
    """Make the wrapper use the copy of the first of these adapters that has one, or else the original module."""
    own = [name for name in adapter_names if name in wrapper_adapters(wrapper)]
    if own:
        wrapper.set_adapter(own[0])
    elif hasattr(wrapper, "check_set_adapter"):  # these releases can point at no adapter
        wrapper.set_adapter([])
    wrapper.enable_adapters(enabled and bool(own or hasattr(wrapper, "check_set_adapter")))


def delete_from_wrapper(wrapper: Any, adapter_name: str, active: list[str]) -> None:
    if hasattr(type(wrapper), "delete_adapter"):
        wrapper.delete_adapter(adapter_name, new_active_adapters=active)
    elif adapter_name in getattr(wrapper, "modules_to_save", ()):
        del wrapper.modules_to_save[adapter_name]
        getattr(wrapper, "_adapters", set()).discard(adapter_name)
        wrapper._active_adapter = next(iter(wrapper.modules_to_save), adapter_name)


def named_arguments(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by name, since their order differs between releases."""
    return {**dict(zip(inspect.signature(function).parameters, args, strict=False)), **kwargs}


def clean_loading_report() -> Any:
    """What `PreTrainedModel.load_adapter` returns when all went well: a report from transformers 5 on."""
    from transformers import modeling_utils

    report = getattr(modeling_utils, "LoadStateDictInfo", None)
    if report is None:
        return None
    return report(**{name: set() for name in inspect.signature(report).parameters})


def checkpointed_layer(owner: nn.Module, function: Any) -> Any:
    """The layer that `owner._gradient_checkpointing_func` is about to run, or None if that cannot be told.

    The owner is the layer itself from transformers 4.52 on. Before, it is the decoder, which passes `layer.__call__`.
    """
    if any(cls.__name__ == "GradientCheckpointingLayer" for cls in type(owner).__mro__):
        return owner
    return getattr(getattr(function, "func", function), "__self__", None)
