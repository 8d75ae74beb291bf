"""Wrappers of PEFT's helpers that know only LoRA."""

from collections.abc import Callable, Iterator
from typing import Any

import peft

from trl_gqa_adapter.compat import named_arguments, uncompiled
from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.integrations.peft_functions import checked_names_below
from trl_gqa_adapter.integrations.peft_loading import check_stacked_folder
from trl_gqa_adapter.models.history import note_load
from trl_gqa_adapter.storage.tensor_file import hub_options, read_tensors
from trl_gqa_adapter.tuner.config import is_prompt_config
from trl_gqa_adapter.tuner.extra_modules import other_methods_layers
from trl_gqa_adapter.tuner.peft_tuner import tuner_of
from trl_gqa_adapter.tuner.record import record_of


def hotswap_adapter(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    named = named_arguments(["model", "model_name_or_path", "adapter_name"], args, kwargs)
    model = uncompiled(named.get("model"))
    if record_of(model) is None or model is None:
        return original(*args, **kwargs)
    source, name = str(named["model_name_or_path"]), named["adapter_name"]
    if name not in model.peft_config:
        raise AdapterError(f"No adapter is named {name!r}. The model has {list(model.peft_config)}.")
    if not is_prompt_config(present := model.peft_config[name]):
        check_stacked_folder(model, source, named)
        original(*args, **kwargs)
        return note_load(model, present, source, named)
    new = peft.PeftConfig.from_pretrained(source, **hub_options(named))
    if not is_prompt_config(new) or new.trainable_token_indices != present.trainable_token_indices:
        raise AdapterError(f"{source} is of another method than {name!r}, or trains other tokens. Use load_adapter().")
    checked_names_below(model if (tuner := tuner_of(model)) is None else tuner.model, new)
    peft.set_peft_model_state_dict(model, read_tensors(source, named), adapter_name=name)  # which checks all the rest
    return note_load(model, present, source, named)


def rescale_adapter_scale(original: Callable[..., Iterator[None]], *args: Any, **kwargs: Any) -> Iterator[None]:
    """A generator, as the original is inside its decorator. Only the top stage is rescaled."""
    named = named_arguments(["model", "multiplier"], args, kwargs)
    record, multiplier = record_of(named.get("model")), named.get("multiplier")
    if record is None or record.manager == "nobody":
        yield from original(*args, **kwargs)
        return
    if not isinstance(multiplier, (int, float)):
        raise AdapterError(f"multiplier must be a number, not {multiplier!r}.")
    has_siblings = record.manager == "transformers" and other_methods_layers(named["model"])
    strengths = {part: part.strength for adapter in record.adapters.values() for part in adapter.parts}
    try:
        for part in strengths:
            part.strength *= multiplier
        yield from original(*args, **kwargs) if has_siblings else [None]
    finally:
        for part, strength in strengths.items():
            part.strength = strength
