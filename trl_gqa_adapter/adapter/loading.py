"""The three ways to load a saved adapter. Each reads and checks the files before it touches the model."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from json import JSONDecodeError
from pickle import UnpicklingError
from typing import Any

import peft
from safetensors import SafetensorError
from torch import Tensor

from trl_gqa_adapter.adapter import compat
from trl_gqa_adapter.adapter.in_peft_model import has_our_tuner
from trl_gqa_adapter.adapter.initialisation import is_loading
from trl_gqa_adapter.adapter.plan import make_plan
from trl_gqa_adapter.adapter.tuner import inject, stays_stock
from trl_gqa_adapter.adapter.weights import check_fit
from trl_gqa_adapter.errors import AdapterError


def checked_from_pretrained(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`PeftModel.from_pretrained`."""
    named = compat.named_arguments(original, args, kwargs)
    base, source = named["model"], named["model_id"]
    config = named.get("config") or read_config(source, named)
    if not isinstance(config, peft.AdaptionPromptConfig) or stays_stock(base):
        return original(*args, **kwargs)
    with _checked(base, config, source, named):
        model = original(*args, **kwargs)
    if not named.get("is_trainable"):  # older releases leave modules_to_save trainable
        model.base_model.set_requires_grad(model.active_adapter, False)
    return model


def checked_load_adapter(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`PeftModel.load_adapter`."""
    named = compat.named_arguments(original, args, kwargs)
    model, source = args[0], named["model_id"]
    if has_our_tuner(model) and not is_loading.get():  # from_pretrained calls this, and has checked the files
        config = model.peft_config.get(named["adapter_name"]) or read_config(source, named)
        if config is not None:
            with _checked(model.base_model.model, config, source, named):
                return original(*args, **kwargs)
    return original(*args, **kwargs)


def load_into_transformers_model(original: Any, *args: Any, **kwargs: Any) -> Any:
    """`PreTrainedModel.load_adapter`, which `from_pretrained(adapter_folder)` and `pipeline` call."""
    named = compat.named_arguments(original, args, kwargs)
    model, load_config = args[0], named.get("load_config")
    source = named.get("peft_model_id") or getattr(load_config, "pretrained_model_name_or_path", None)
    options = {**named, **(getattr(load_config, "download_kwargs", None) or {}), **(named.get("adapter_kwargs") or {})}
    config = named.get("peft_config") or (source and read_config(source, options))
    if not isinstance(config, peft.AdaptionPromptConfig) or stays_stock(model):
        return original(*args, **kwargs)
    tensors = named.get("adapter_state_dict") or (read_tensors(source, options) if source else {})
    plan, name = make_plan(model, config), named.get("adapter_name") or "default"
    check_fit(model, plan, tensors)
    plan.config.inference_mode = not named.get("is_trainable")
    with _loading():
        inject(model, plan.config, name)
    model._hf_peft_config_loaded = True
    tensors = {key.removeprefix("base_model.model."): tensor for key, tensor in tensors.items()}
    peft.set_peft_model_state_dict(model, tensors, adapter_name=name)
    if plan.config.inference_mode:
        model.eval()
    return compat.clean_loading_report()


def read_config(source: str | os.PathLike[str], options: dict[str, Any]) -> Any:
    """The saved config if it is an adaption prompt's, or else None."""
    source, hub = os.fspath(source), _hub_options(options)
    try:
        peft_type = peft.PeftConfig._get_peft_type(source, **hub)
    except JSONDecodeError as error:
        raise AdapterError(f"The adapter_config.json in {source} is truncated or corrupt: {error}") from error
    return peft.AdaptionPromptConfig.from_pretrained(source, **hub) if peft_type == "ADAPTION_PROMPT" else None


def read_tensors(source: str | os.PathLike[str], options: dict[str, Any]) -> dict[str, Tensor]:
    source = os.fspath(source)
    folder = os.path.join(source, options.get("subfolder") or "")
    if os.path.isdir(folder) and not {"adapter_model.safetensors", "adapter_model.bin"} & set(os.listdir(folder)):
        raise AdapterError(f"The adapter's weights are missing: {folder} has no adapter_model.safetensors.")
    try:
        return dict(peft.load_peft_weights(source, device="cpu", **_hub_options(options)))
    except (SafetensorError, UnpicklingError, EOFError, RuntimeError) as error:
        raise AdapterError(f"The adapter_model file in {source} is truncated or corrupt: {error}") from error


@contextmanager
def _checked(base: Any, config: Any, source: str, options: dict[str, Any]) -> Iterator[None]:
    plan = make_plan(base, config)
    check_fit(base, plan, read_tensors(source, options), options.get("ignore_mismatched_sizes", False))
    # PEFT lays an offloaded model out afresh, because LoRA renames its weights. Prompts alone rename nothing.
    needs_new_layout = plan.config.modules_to_save or plan.config.trainable_token_indices
    asks_for_new_layout = options.get("device_map") or options.get("max_memory")
    device_map = None if needs_new_layout or asks_for_new_layout else vars(base).pop("hf_device_map", None)
    try:
        with _loading():
            yield
    finally:
        if device_map is not None:
            base.hf_device_map = device_map


@contextmanager
def _loading() -> Iterator[None]:
    token = is_loading.set(True)
    try:
        yield
    finally:
        is_loading.reset(token)


def _hub_options(options: dict[str, Any]) -> dict[str, Any]:
    hub, _ = peft.PeftModel._split_kwargs(options)
    return {name: value for name, value in hub.items() if value not in (None, "")}
