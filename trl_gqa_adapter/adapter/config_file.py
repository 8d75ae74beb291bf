"""Reads and writes adapter_config.json so that every PEFT release opens it, or fails to. See docs/file-format.md."""

import dataclasses
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from peft import AdaptionPromptConfig

from trl_gqa_adapter.adapter.config import EXTRA_FIELDS, LlamaAdapterConfig, has_extra_modules
from trl_gqa_adapter.errors import AdapterError

FORMAT = 1
OUR_KEY = "trl_gqa_adapter"
LLAMA_ADAPTER_FIELDS = ("gate", "prompt_std", "prompt_scale", "gate_scale")
# No module has this name, so stock PEFT raises where it would otherwise drop a part of the adapter.
NOT_FOR_STOCK = "needs trl_gqa_adapter"


def save_config(config: Any, save_directory: str | os.PathLike[str], **kwargs: Any) -> None:
    # Older releases raise on a key that they do not know, so ours go under auto_mapping, which all let through.
    left_out = ("peft_version", *EXTRA_FIELDS, *LLAMA_ADAPTER_FIELDS)
    fields = {name: value for name, value in dataclasses.asdict(config).items() if name not in left_out}
    ours = {name: getattr(config, name) for name in EXTRA_FIELDS if getattr(config, name)}
    if isinstance(config, LlamaAdapterConfig):
        ours["llama_adapter"] = {name: getattr(config, name) for name in LLAMA_ADAPTER_FIELDS}
    if has_extra_modules(config) or getattr(config, "gate", None) == "per_head":
        ours["target_modules"], fields["target_modules"] = config.target_modules, NOT_FOR_STOCK
    auto_mapping = dict(kwargs.get("auto_mapping_dict") or config.auto_mapping or {})
    if ours:
        auto_mapping[OUR_KEY] = {"format": FORMAT, **ours}
    text = json.dumps({**fields, "auto_mapping": auto_mapping or None}, indent=2, sort_keys=True, default=sorted)
    Path(save_directory).mkdir(parents=True, exist_ok=True)
    Path(save_directory, "adapter_config.json").write_text(text, encoding="utf-8")


def read_json(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    fields = original(*args, **kwargs)
    if fields.get("peft_type") == "ADAPTION_PROMPT" and not hasattr(AdaptionPromptConfig, "peft_version"):
        fields.pop("peft_version", None)
    return fields


def load_config(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    config = original(*args, **kwargs)
    if not isinstance(config, AdaptionPromptConfig) or OUR_KEY not in (config.auto_mapping or {}):
        return config
    auto_mapping = dict(config.auto_mapping or {})
    ours = dict(auto_mapping.pop(OUR_KEY))
    if (version := ours.pop("format", None)) != FORMAT:
        raise AdapterError(f"This adapter has format {version!r}, and we read {FORMAT}. Upgrade trl_gqa_adapter.")
    llama_adapter = ours.pop("llama_adapter", None)
    fields = {**dataclasses.asdict(config), **ours, "auto_mapping": auto_mapping or None}
    return AdaptionPromptConfig(**fields) if llama_adapter is None else LlamaAdapterConfig(**fields, **llama_adapter)
