"""Our block in adapter_config.json. A PEFT release either opens the file whole, or fails to."""

import dataclasses
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.stacking.lower_adapters import LowerAdapter
from trl_gqa_adapter.storage.base_record import BaseRecord
from trl_gqa_adapter.tuner.config import (
    AdaptionPromptConfig,
    OwnConfig,
    PeftConfig,
    has_extra_modules,
    is_prompt_config,
    own_configs,
)

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Fields = dict[str, Any]

PROMPT_TYPE = "ADAPTION_PROMPT"
# Older releases raise on a key that they do not know, so ours go under auto_mapping, which all let through.
OUR_KEY = "trl_gqa_adapter"
# No module or method has this name, so stock PEFT raises where it would otherwise load a part of the adapter.
NOT_FOR_STOCK = "needs trl_gqa_adapter"
# That error does not quote the name, but stock PEFT's error or warning about an unknown key does.
NAMES_US = "needs_trl_gqa_adapter"
STACKED_NOTE = "adapter_below.txt"  # for people who look into the folder
CONFIG_FILE = "adapter_config.json"


def _field_names(config_class: type["DataclassInstance"]) -> list[str]:
    return [field.name for field in dataclasses.fields(config_class)]


def _own_fields(config_class: type[OwnConfig]) -> list[str]:
    return [name for name in _field_names(config_class) if name not in _field_names(OwnConfig)]


EXTRA_FIELDS = ("modules_to_save", "trainable_token_indices")
BLOCK_KEYS = {"format", "peft_type", "below", "base", "target_modules", *EXTRA_FIELDS}


def involves_prompts(config: object) -> bool:
    return is_prompt_config(config) or bool(_block(getattr(config, "auto_mapping", None)))


def recorded_below(config: PeftConfig) -> list[LowerAdapter]:
    return [LowerAdapter(**lower) for lower in _block(getattr(config, "auto_mapping", None)).get("below", ())]


def recorded_base(config: PeftConfig) -> BaseRecord:
    fields = _block(config.auto_mapping).get("base")
    if fields is not None and (not isinstance(fields, dict) or fields.keys() != set(_field_names(BaseRecord))):
        raise AdapterError("The adapter's record of its base has lost or unknown keys. Upgrade trl_gqa_adapter.")
    return BaseRecord(**fields or {})


@contextmanager
def recording(config: PeftConfig, base: BaseRecord, below: list[LowerAdapter]) -> Iterator[None]:
    """Only for a save: the config is the user's, and may go on to serve another model."""
    before = config.auto_mapping
    block = {**_block(before), "base": dataclasses.asdict(base)}
    if below:
        block["below"] = list(map(dataclasses.asdict, below))
    config.auto_mapping = {**(before or {}), OUR_KEY: block}
    try:
        yield
    finally:
        config.auto_mapping = before


def write_stacked_note(folder: Path, config: PeftConfig) -> None:
    note = folder / STACKED_NOTE
    note.unlink(missing_ok=True)
    if below := recorded_below(config):
        lines = (f"This adapter needs trl_gqa_adapter, and loads only over {lower}.\n" for lower in below)
        note.write_text("".join(lines), encoding="utf-8")


def to_saved(fields: Fields, config: PeftConfig) -> Fields:
    """Turn what PEFT would save for this config into what we save."""
    fields, block = dict(fields), {}
    if is_prompt_config(config):
        block = {name: value for name in EXTRA_FIELDS if (value := fields.pop(name, None))}
        if isinstance(config, OwnConfig):
            block[config.saved_as] = {name: fields.pop(name) for name in _own_fields(config.saved_class())}
        if has_extra_modules(config) or (isinstance(config, OwnConfig) and not config.stock_peft_can_load()):
            block["target_modules"], fields["target_modules"] = config.target_modules, NOT_FOR_STOCK
            fields[NAMES_US] = True
    block |= _of_the_model(_block(config.auto_mapping))
    if "below" in block or (isinstance(config, OwnConfig) and config.file_format == 2):
        block["peft_type"], fields["peft_type"] = fields["peft_type"], NOT_FOR_STOCK
    if block:
        block["format"] = 2 if "peft_type" in block else 1
        fields["auto_mapping"] = {**(fields.get("auto_mapping") or {}), OUR_KEY: block}
    return fields


def from_saved(fields: Fields) -> Fields:
    """Check a file's fields, and turn them into ones that the installed PEFT can build a config from."""
    block = _checked_block(fields)
    restored: Fields = {name: block[name] for name in ("peft_type", "target_modules") if name in block}
    fields = {**fields, **restored}
    if fields.get("peft_type") != PROMPT_TYPE:
        return fields
    known = _field_names(AdaptionPromptConfig)
    # As PEFT does from 0.15. Earlier releases would raise.
    if unknown := fields.keys() - {*known, "peft_version", NAMES_US}:
        warnings.warn(f"Ignoring {sorted(unknown)} in adapter_config.json. A later peft may use them.", stacklevel=2)
    return {name: value for name, value in fields.items() if name in known}


def with_block_applied(config: PeftConfig) -> PeftConfig:
    """The config that was saved, given the one that PEFT built. Of the block, only `_of_the_model` stays in it."""
    block = _block(getattr(config, "auto_mapping", None))
    if not block:
        return config
    kept = {OUR_KEY: _of_the_model(block)} if _of_the_model(block) else {}
    config.auto_mapping = {**{k: v for k, v in (config.auto_mapping or {}).items() if k != OUR_KEY}, **kept} or None
    if not is_prompt_config(config):
        return config
    fields = dataclasses.asdict(config) | {name: block[name] for name in EXTRA_FIELDS if name in block}
    own = next((cls for cls in own_configs().values() if cls.saved_as in block), None)
    return AdaptionPromptConfig(**fields) if own is None else own(**fields, **_own_entry(block, own))


def _of_the_model(block: Fields) -> Fields:
    """The entries that describe the model which the adapter was trained on, and are no field of its config."""
    return {name: block[name] for name in ("base", "below") if block.get(name)}


def _own_entry(block: Fields, config_class: type[OwnConfig]) -> Fields:
    entry = block[config_class.saved_as]
    return entry if isinstance(entry, dict) else {}


def _block(auto_mapping: object) -> Fields:
    block: Fields = auto_mapping.get(OUR_KEY, {}) if isinstance(auto_mapping, dict) else {}
    return block


def _checked_block(fields: Fields) -> Fields:
    block, where = _block(fields.get("auto_mapping")), f"auto_mapping.{OUR_KEY} in adapter_config.json"
    if not isinstance(block, dict):
        raise AdapterError(f"The block {where} is corrupt: it is {block!r}.")
    if any(fields.get(name) == NOT_FOR_STOCK and name not in block for name in ("peft_type", "target_modules")):
        raise AdapterError(f"The block {where} has been lost, and the adapter cannot be loaded without it.")
    if not block:
        return block
    if (version := block.get("format")) not in (1, 2):
        raise AdapterError(f"This adapter has format {version!r}, and we read 1 and 2. Upgrade trl_gqa_adapter.")
    if unknown := block.keys() - BLOCK_KEYS - own_configs().keys():
        raise AdapterError(f"The block {where} has unknown keys, {sorted(unknown)}. Upgrade trl_gqa_adapter.")
    saved_configs = [cls for cls in own_configs().values() if cls.saved_as in block]
    entries = [(cls.saved_as, _own_entry(block, cls), _own_fields(cls)) for cls in saved_configs]
    entries += [("below", lower, _field_names(LowerAdapter)) for lower in block.get("below") or ()]
    for key, entry, names in entries:
        if wrong := set(names) ^ set(entry if isinstance(entry, dict) else ()):
            raise AdapterError(f"{key} of the block {where} has lost or unknown keys, {sorted(wrong)}.")
    return block
