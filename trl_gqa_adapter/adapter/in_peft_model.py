"""Wrappers of PeftModel's own methods, for what the tuner cannot settle from inside."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from peft import AdaptionPromptConfig

from trl_gqa_adapter.adapter.compat import named_arguments
from trl_gqa_adapter.adapter.tuner import AdaptionPromptTuner, check_fits_stock, keeping_requires_grad, stays_stock


def has_our_tuner(peft_model: Any) -> bool:
    return isinstance(peft_model._modules.get("base_model"), AdaptionPromptTuner)


def add_adapter(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    named = named_arguments(original, (model, *args), kwargs)
    if not isinstance(named["peft_config"], AdaptionPromptConfig):
        return original(model, *args, **kwargs)
    if not has_our_tuner(model):
        if stays_stock(model):
            check_fits_stock(named["peft_config"])
        return original(model, *args, **kwargs)
    tuner, name = model.base_model, named["adapter_name"]
    tuner.plan_adapter(name, named["peft_config"])  # raise out here: after an error PEFT deletes that name's config
    with keeping_requires_grad(model):
        result = original(model, *args, **kwargs)
    # PEFT has set up the new adapter's modules_to_save as if that adapter were the active one.
    tuner.sync_modules()
    tuner.set_requires_grad(name, False)
    return result


def disable_adapter(original: Callable[..., Any], model: Any) -> Any:
    return _disabled(model) if has_our_tuner(model) else original(model)


@contextmanager
def _disabled(model: Any) -> Iterator[None]:
    """PEFT's own turns the adapter back on when an inner block ends."""
    tuner = model.base_model
    was_enabled = tuner._adapters_enabled
    tuner.disable_adapter_layers()
    try:
        yield
    finally:
        if was_enabled:
            tuner.enable_adapter_layers()


def delete_adapter(model: Any, adapter_name: str) -> None:
    """For releases that pass this call straight to the tuner, and go on naming the deleted adapter as active."""
    model.base_model.delete_adapter(adapter_name)
    if has_our_tuner(model) and model.base_model.active_adapters:
        model.active_adapter = model.base_model.active_adapters[0]
