"""What happened to a model that its weights and configs do not show, noted as it happens.

The notes are kept on the transformers model, so a copy of it has them too. They are built-in containers, so a pickled
model that uses only LoRA does not come to need this package.
"""

from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from trl_gqa_adapter.models.locations import LOCATING_OPTIONS, Location

ATTRIBUTE = "_trl_gqa_adapter_history"
WEIGHT_OPTIONS = ("variant", "gguf_file")  # with these, `from_pretrained` chooses among the files of one location


def bare_model(model: nn.Module) -> PreTrainedModel:
    """The transformers model inside whatever PEFT, TRL or torch has put around it."""
    return next((each for each in model.modules() if isinstance(each, PreTrainedModel)), model)


def _read(model: nn.Module, name: str, default: Any) -> Any:
    return vars(bare_model(model)).get(ATTRIBUTE, {}).get(name, default)


def _write(model: nn.Module, name: str, value: object) -> None:
    attributes = vars(bare_model(model))
    attributes[ATTRIBUTE] = {**attributes.get(ATTRIBUTE, {}), name: value}


def _among(options: Mapping[str, object], names: tuple[str, ...]) -> dict[str, str]:
    # From transformers 5, a revision can carry the commit that it stood for.
    return {name: str(getattr(value, "resolved", value)) for name in names if (value := options.get(name))}


def note_base_options(model: PreTrainedModel, options: Mapping[str, object]) -> None:
    if kept := _among(options, LOCATING_OPTIONS + WEIGHT_OPTIONS):
        _write(model, "base_options", kept)


def weight_options(model: nn.Module) -> dict[str, str]:
    return _among(_read(model, "base_options", {}), WEIGHT_OPTIONS)


def base_location(model: nn.Module, revision_if_unknown: str | None = None) -> Location:
    base = bare_model(model)
    name, options = str(getattr(base, "name_or_path", "")), _among(_read(base, "base_options", {}), LOCATING_OPTIONS)
    for revision in (
        getattr(base.config, "_commit_hash", None),
        options.get("revision", revision_if_unknown or "main"),
    ):
        if revision and (commit := Location(name, {**options, "revision": revision}).commit()):
            return Location(name, {**options, "revision": commit})
    return Location(name, options)


def note_merge(model: nn.Module) -> None:
    _write(model, "has_merged_adapter", True)


def has_merged_adapter(model: nn.Module) -> bool:
    return bool(_read(model, "has_merged_adapter", False))


def note_digests(model: nn.Module, digests: Mapping[str, object]) -> None:
    _write(model, "digests", digests)


def noted_digests(model: nn.Module) -> dict[str, Any]:
    return dict(_read(model, "digests", {}))


# An adapter is told by its config in `model.peft_config`, since two adapters of a stack can have the same name.


def _of_adapter(model: nn.Module, config: object) -> dict[str, Any]:
    return next((notes for each, notes in _read(model, "adapters", ()) if each is config), {})


def _note_adapter(model: nn.Module, config: object, notes: dict[str, object]) -> None:
    others = [pair for pair in _read(model, "adapters", ()) if pair[0] is not config]
    _write(model, "adapters", [*others, (config, notes)])


def note_load(model: nn.Module, config: object, source: Location) -> None:
    _note_adapter(model, config, {"location": (source.path, _among(source.options, LOCATING_OPTIONS))})


def note_tokenizer(model: nn.Module, config: object, tokenizer: object) -> None:
    _note_adapter(model, config, {**_of_adapter(model, config), "tokenizer": tokenizer})


def location_of(model: nn.Module, config: object) -> Location | None:
    """Where the adapter's tensors were last loaded from."""
    noted = _of_adapter(model, config).get("location")
    return None if noted is None else Location(*noted)


def tokenizer_of(model: nn.Module, config: object) -> Any:
    """The tokenizer or processor of the Trainer that last trained the adapter."""
    return _of_adapter(model, config).get("tokenizer")
