"""Differences between releases of torch, transformers and peft. Each is found by a feature, never by a version."""

import inspect
from collections.abc import Callable, Iterable, MutableMapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from trl_gqa_adapter.errors import missing_seam

# peft is imported inside the functions: the attention patch loads this module while peft may be halfway imported.

is_compiling: Callable[[], bool] = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling


Args = tuple[Any, ...]  # of a call into another library, or of a hook
Kwargs = dict[str, Any]


def named_arguments(names: Iterable[str], args: Args, kwargs: Kwargs) -> Kwargs:
    """A call's arguments by name, given the names of its leading parameters."""
    return {**dict(zip(names, args)), **kwargs}  # noqa: B905 (torch.compile cannot trace `strict`)


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside torch.compile's `OptimizedModule`, if it is in one."""
    return getattr(module, "_orig_mod", module)


def parameter_names(function: Callable[..., object]) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def despite_checkpoints(change_state: Callable[..., None], *arguments: object) -> None:
    """For compiled code, which may not change outside state within a checkpoint, since a recomputation would not."""
    from torch._dynamo import utils

    if hasattr(utils, "_disable_side_effect_safety_checks_for_current_subtracer"):
        utils._disable_side_effect_safety_checks_for_current_subtracer(change_state, *arguments)
    else:
        change_state(*arguments)


def has_saved_tensor_hooks() -> bool:
    """Whether offloading or a checkpoint is taking the tensors that autograd saves. Before torch 2.8, it may be."""
    top_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    return not is_compiling() and (top_hooks is None or top_hooks(True) is not None)


def tuner_registry() -> MutableMapping[str, object]:
    from peft import peft_model

    for name in ("PEFT_TYPE_TO_TUNER_MAPPING", "PEFT_TYPE_TO_MODEL_MAPPING"):
        if hasattr(peft_model, name):
            registry: MutableMapping[str, object] = getattr(peft_model, name)
            return registry
    raise missing_seam("peft", "peft.peft_model.PEFT_TYPE_TO_TUNER_MAPPING")


def stock_activates_new_prompts() -> bool:
    """Before peft 0.21, adding or loading an adaption prompt also switches to it."""
    from peft import AdaptionPromptModel

    return not hasattr(AdaptionPromptModel, "_temporarily_active")


def stock_ignores_inference_mode() -> bool:
    """Before peft 0.22, this helper looks for the adapter's name in parameters that lack it, and freezes nothing."""
    from peft.tuners.adaption_prompt import model

    return hasattr(model, "_freeze_adapter")


def can_name_weights_in_config() -> bool:
    """Whether `from_pretrained` honours a config's `transformers_weights`."""
    from transformers import modeling_utils

    find_files = getattr(modeling_utils, "_get_resolved_checkpoint_files", None)
    return find_files is not None and "transformers_explicit_filename" in parameter_names(find_files)


def dtype_option(dtype: object) -> dict[str, object]:
    """For `from_pretrained`, whose argument was renamed along with the config's field."""
    from transformers import PretrainedConfig

    return {"dtype" if hasattr(PretrainedConfig, "torch_dtype") else "torch_dtype": dtype}


def no_init_weights() -> AbstractContextManager[None]:
    """Within it, a new model's weights are left as they are allocated. It has its own module from transformers 5 on."""
    from transformers import modeling_utils

    context: AbstractContextManager[None] = getattr(modeling_utils, "init", modeling_utils).no_init_weights()
    return context


def clean_loading_report() -> object:
    """What `PreTrainedModel.load_adapter` returns when all went well: a report from transformers 5 on."""
    from transformers import modeling_utils

    report = getattr(modeling_utils, "LoadStateDictInfo", None)
    return None if report is None else report(**{name: set() for name in parameter_names(report)})


def checkpointed_layer(owner: nn.Module, function: object) -> object:
    """The layer that `owner._gradient_checkpointing_func` is about to run, or None if that cannot be told.

    The owner is the layer itself from transformers 4.52 on. Before, it is the decoder, which passes `layer.__call__`.
    """
    if any(cls.__name__ == "GradientCheckpointingLayer" for cls in type(owner).__mro__):
        return owner
    return getattr(getattr(function, "func", function), "__self__", None)
