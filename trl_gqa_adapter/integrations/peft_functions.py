"""Wrappers of PEFT's public functions, and of the tuner that it builds."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules.module import _IncompatibleKeys

from trl_gqa_adapter.compat import named_arguments, parameter_names, uncompiled
from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.models.history import note_merge
from trl_gqa_adapter.models.shards import from_first_rank
from trl_gqa_adapter.storage.checks import check_tensors
from trl_gqa_adapter.storage.config_file import recorded_below
from trl_gqa_adapter.storage.keys import PEFT_PREFIX
from trl_gqa_adapter.storage.state_dicts import base_embeddings, load_tensors, saved_tensors
from trl_gqa_adapter.tuner.config import PeftConfig, is_prompt_config
from trl_gqa_adapter.tuner.extra_modules import other_methods_layers, without_own_saving
from trl_gqa_adapter.tuner.in_place import activate, add_in_place, plan_in_place
from trl_gqa_adapter.tuner.peft_tuner import AdaptionPromptTuner
from trl_gqa_adapter.tuner.record import Adapter, record_of
from trl_gqa_adapter.tuner.scale import check_can_share_projections, has_scales
from trl_gqa_adapter.tuner.stacking import adapters_below, check_adapters_below, uncover
from trl_gqa_adapter.tuner.stock import check_fits_stock, runs_on_stock_peft


def build_tuner(original: Callable[..., nn.Module], *args: Any, **kwargs: Any) -> nn.Module:
    named = named_arguments(["model", "configs", "adapter_name"], args, kwargs)
    model, name = named["model"], named["adapter_name"]
    if not runs_on_stock_peft(model):
        return AdaptionPromptTuner(model, named["configs"][name], name)
    check_fits_stock(model, named["configs"][name])
    return original(*args, **kwargs)


def get_state_dict(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    named = named_arguments(parameter_names(original), args, kwargs)
    model = named.get("model")
    if named.get("unwrap_compiled"):
        model = uncompiled(model)
    adapter = _own_adapter(model, named.get("adapter_name", "default"))
    if adapter is None or model is None:
        return original(*args, **kwargs)
    state_dict = model.state_dict() if named.get("state_dict") is None else named["state_dict"]
    if model is uncompiled(model):  # Trainer takes the state dict from the compiled model, and saves the inner one
        state_dict = {key.removeprefix("_orig_mod."): tensor for key, tensor in state_dict.items()}
    saved = saved_tensors(model, adapter, state_dict)
    without_parts = {key: tensor for key, tensor in state_dict.items() if ".adaption." not in key}
    with without_own_saving(adapter.wrappers):
        return {**base_embeddings(model, original(**{**named, "state_dict": without_parts})), **saved}


def set_state_dict(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    named = named_arguments(parameter_names(original), args, kwargs)
    model, tensors = named.get("model"), named.get("peft_model_state_dict")
    adapter = _own_adapter(model, named.get("adapter_name", "default"))
    if model is None or tensors is None:
        return original(*args, **kwargs)
    if adapter is not None:
        tensors = from_first_rank(adapter.parameters(), tensors)
        checked = check_tensors(model, adapter.plan, tensors, named.get("ignore_mismatched_sizes", False))
        load_tensors(model, adapter, checked)
        return _IncompatibleKeys([], [])
    if any(key.startswith(2 * PEFT_PREFIX) for key in tensors) and record_of(model) is not None:
        # Saved from a PeftModel inside a PeftModel. Over prompts, we stack on the inner model instead.
        named["peft_model_state_dict"] = {key.removeprefix(PEFT_PREFIX): value for key, value in tensors.items()}
        return original(**named)
    return original(*args, **kwargs)


def _own_adapter(model: object, name: str) -> Adapter | None:
    """The prompt that the model's config of this name stands for. Stages of different methods may share a name."""
    config, record = getattr(model, "peft_config", {}).get(name), record_of(model)
    if record is None or config is None:
        return None
    is_covered = record.manager == "nobody"
    if is_prompt_config(config) and not is_covered:
        return record.adapter(name)
    if is_prompt_config(config) or (record.pinned.wrappers and not is_covered):
        raise AdapterError(f"Another adapter has been stacked on {name!r}. Call unload() on that one first.")
    return None


def inject_adapter_in_model(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    named = named_arguments(parameter_names(original), args, kwargs)
    config, model, name = named.get("peft_config"), named.get("model"), named.get("adapter_name", "default")
    if config is None or model is None:
        return original(*args, **kwargs)
    stays_active = checked_names_below(model, config)
    if is_prompt_config(config) and not runs_on_stock_peft(model):
        add_in_place(model, plan_in_place(model, config, name), name, stays_active, will_be_overwritten=False)
        return model
    record = record_of(model)
    if record is None or record.manager == "nobody":
        return original(*args, **kwargs)
    check_can_share_projections(record.part_plans, meets_other_layers=True)
    has_wrappers = getattr(config, "modules_to_save", None) or getattr(config, "trainable_token_indices", None)
    if name in record.adapters and (record.manager == "transformers" or has_wrappers or record.wrappers):
        raise AdapterError(f"The model already has an adapter named {name!r}.")
    active, enabled = record.active, record.enabled
    result = original(*args, **kwargs)
    if record.manager == "transformers":
        activate(model, record, [name, *stays_active], enabled)
    else:
        record.switch(active, enabled)
    for adapter in record.adapters.values():  # as PEFT freezes all else, stock prompts included
        adapter.requires_grad_(False)
    return result


def checked_names_below(model: nn.Module, config: PeftConfig) -> list[str]:
    """The model's names for the adapters that this one was trained over. Raises unless they are all running."""
    wanted = recorded_below(config)
    check_adapters_below(model, config, wanted)
    return [lower.name for lower in adapters_below(model, config)] if wanted else []


def merge(original: Callable[..., Any], tuner: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """`merge_adapter()` of another method's tuner."""
    if (record := record_of(tuner)) is not None and has_scales(record.part_plans):
        raise AdapterError(
            "This adapter cannot be merged while a LlamaAdapterV2Config scales the same projections: the scales would "
            "then apply to it too. Keep the two apart, or merge the V2 adapter before you stack on it."
        )
    return original(tuner, *args, **kwargs)


def merge_and_unload(original: Callable[..., Any], tuner: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Of another method's tuner. In a quantized base, nothing else would show the merge afterwards."""
    model = merge(original, tuner, *args, **kwargs)
    note_merge(model)
    return model


def unload(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`unload()` of another method's tuner."""
    model = original(*args, **kwargs)
    record = record_of(model)
    if record is not None and record.manager == "nobody" and not other_methods_layers(model):
        uncover(model, record)
    return model
