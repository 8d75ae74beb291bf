"""Wrappers that give TRL's ModelConfig its `gqa_adapter` key. Without that key, they change nothing."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

from trl_gqa_adapter.compat import named_arguments
from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.integrations import trl_adapters

LORA_SWITCHES = ("use_rslora", "use_dora")
YAML_KEYS = "_keys_from_yaml"


def check_model_config(original: Callable[..., None], options: Any) -> None:
    original(options)
    if getattr(options, "gqa_adapter", None) is None:
        if sizes := [name for name in trl_adapters.SIZE_KEYS if getattr(options, name, None) is not None]:
            raise AdapterError(f"{sizes[0]} was given without gqa_adapter, which chooses the method.")
        return
    fields = dataclasses.fields(options)
    changed = (field.name for field in fields if getattr(options, field.name) != field.default)
    _check_no_lora_keys([name for name in changed if name.startswith("lora_") or name in LORA_SWITCHES])
    trl_adapters.requested_config(options)  # now, since a script may load the model before it asks for the config


def _check_no_lora_keys(keys: list[str]) -> None:
    if keys:
        raise AdapterError(f"gqa_adapter replaces LoRA, so {', '.join(keys)} would have no effect. Delete that.")


def note_yaml_keys(original: Callable[..., Any], parser: Any, *args: Any, **keys: Any) -> Any:
    setattr(parser, YAML_KEYS, list(keys))
    return original(parser, *args, **keys)


def parse(original: Callable[..., Any], parser: Any, *args: Any, **kwargs: Any) -> Any:
    """The result cannot show that a key was set to its default, as `lora_r: 16` is."""
    words = list(named_arguments(["args"], args, kwargs).get("args") or sys.argv[1:])
    result = original(parser, *args, **kwargs)
    if any(getattr(each, "gqa_adapter", None) for each in result):
        flags = (word[2:].partition("=")[0].replace("-", "_") for word in words if word.startswith("--"))
        _check_no_lora_keys([key for key in (*getattr(parser, YAML_KEYS, ()), *flags) if key.startswith("lora_")])
    return result


def get_peft_config(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    options = next(iter((*args, *kwargs.values())), None)
    if getattr(options, "gqa_adapter", None) is None:
        return original(*args, **kwargs)
    return trl_adapters.requested_config(options)


def get_config_dict(original: Callable[..., Any], cls: type, *args: Any, **kwargs: Any) -> Any:
    """TRL reads config.json from model_name_or_path, and an adapter's folder has none."""
    base = trl_adapters.bases.get(str(args[0])) if args else None
    if base is None:
        return original(cls, *args, **kwargs)
    return original(cls, base, **{name: kwargs[name] for name in kwargs.keys() - {"revision", "_commit_hash"}})
