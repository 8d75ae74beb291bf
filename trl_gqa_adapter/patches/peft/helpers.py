"""Wrappers of PEFT's helpers that know only LoRA."""

from collections.abc import Iterator

from peft import PeftModel
from torch import nn

from trl_gqa_adapter.compat import uncompiled
from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.models.history import note_load
from trl_gqa_adapter.models.locations import Location
from trl_gqa_adapter.patches.call import Call
from trl_gqa_adapter.storage.loading import Saved, check_stack, load_adapter, read_own_config
from trl_gqa_adapter.tuner.config import is_prompt_config
from trl_gqa_adapter.tuner.extra_modules import other_methods_layers
from trl_gqa_adapter.tuner.record import record_of


def hotswap_adapter(call: Call, model: PeftModel, model_name_or_path: str, adapter_name: str) -> None:
    model, location = uncompiled(model), Location.of_call(model_name_or_path, call.kwargs)
    if record_of(model) is not None and adapter_name not in model.peft_config:
        raise AdapterError(f"No adapter is named {adapter_name!r}. The model has {list(model.peft_config)}.")
    present, new = getattr(model, "peft_config", {}).get(adapter_name), read_own_config(location)
    if record_of(model) is None or not is_prompt_config(present):
        check_stack(model, new)
        call()
        return note_load(model, present, location)
    if not is_prompt_config(new) or new.trainable_token_indices != present.trainable_token_indices:
        raise AdapterError(
            f"{location} is of another method than {adapter_name!r}, or trains other tokens. Use load_adapter()."
        )
    return load_adapter(model, adapter_name, Saved(location, new))


def rescale_adapter_scale(call: Call, model: nn.Module, multiplier: float) -> Iterator[None]:
    """A generator, as the original is inside its decorator. Only the top stage is rescaled."""
    record = record_of(model)
    if record is None or record.is_covered:
        yield from call()
        return
    if not isinstance(multiplier, (int, float)):
        raise AdapterError(f"multiplier must be a number, not {multiplier!r}.")
    has_siblings = record.is_in_place and other_methods_layers(model)
    strengths = {part: part.strength for adapter in record.adapters.values() for part in adapter.parts}
    try:
        for part in strengths:
            part.strength *= multiplier
        yield from call() if has_siblings else [None]
    finally:
        for part, strength in strengths.items():
            part.strength = strength
