"""What a saved adapter records of the base that it was trained on, so that export can build that model again."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import transformers
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from trl_gqa_adapter.models import history
from trl_gqa_adapter.models.base_weights import embedding_tables, vocabulary_size
from trl_gqa_adapter.models.locations import Location
from trl_gqa_adapter.models.rope import mean_log_frequency
from trl_gqa_adapter.models.shards import is_sharded
from trl_gqa_adapter.storage import exported
from trl_gqa_adapter.storage.fingerprint import Fingerprint, digests_of, fingerprint_of
from trl_gqa_adapter.storage.keys import plain_key
from trl_gqa_adapter.tuner import extra_modules
from trl_gqa_adapter.tuner.record import records_in

Fields = dict[str, Any]

# These say how a model is stored or run, and not what it computes.
PASSING_FIELDS = {"architectures", "auto_map", "dtype", "gradient_checkpointing", "name_or_path", "quantization_config"}
PASSING_FIELDS |= {"torch_dtype", "transformers_version", "transformers_weights", "use_cache", exported.KEY}


@dataclass
class BaseRecord:
    """The defaults stand for an adapter that has no record."""

    name: str = ""  # its folder or Hub name
    options: Fields = field(default_factory=dict)  # for `from_pretrained`: the commit, the subfolder, the variant
    model_class: str | None = None
    config_class: str | None = None  # not always the model class's own: EXAONE is a `LlamaForCausalLM`
    transformers_version: str | None = None
    stored_config: Fields = field(default_factory=dict)  # its config.json
    config_changes: Fields = field(default_factory=dict)  # by dotted name, such as "text_config.pad_token_id"
    generation_config: Fields | None = None
    mean_log_frequency: float | None = None  # of RoPE, as it ran
    weights: Fingerprint = field(default_factory=dict)
    has_unread_merge: bool = False  # an adapter was merged into weights that the fingerprint cannot see


def describe_base(model: nn.Module, adapter_name: str, revision_if_unknown: str | None) -> BaseRecord:
    base = history.bare_model(model)
    location = history.base_location(base, revision_if_unknown)
    stored = stored_config(location)
    changes = _config_changes(base, location if stored else None)
    digests = history.noted_digests(base) if is_sharded(model) else digests_of(base)
    is_all_read = bool(digests) and all(digests.values())
    replaced = _replaced_modules(base, adapter_name, bool(stored) and was_resized(base, stored))
    kept = {key: hashes for key, hashes in digests.items() if not key.startswith(replaced)}
    options = {name: value for name, value in location.options.items() if name != "cache_dir"}
    return BaseRecord(
        name=location.path,
        options=options | history.weight_options(base),
        model_class=model_class_name(base),
        config_class=type(base.config).__name__ if _is_built_in(type(base.config)) else None,
        transformers_version=transformers.__version__,
        stored_config=stored,
        config_changes=changes,
        generation_config=generation_fields(base),
        mean_log_frequency=mean_log_frequency(base),
        weights=fingerprint_of(kept),
        has_unread_merge=history.has_merged_adapter(base) and not is_all_read,
    )


def model_class_name(base: PreTrainedModel) -> str | None:
    """A name in transformers. Remote code has its Auto class, and a subclass, such as FSDP2's, has its parent's."""
    names = (cls.__name__ for cls in type(base).__mro__ if _is_built_in(cls))
    return getattr(base, "_auto_class", None) or next(names, None)


def _is_built_in(cls: type) -> bool:
    return cls.__module__.startswith("transformers.models.")


def stored_config(location: Location) -> Fields:
    """What a base's config.json says of its computation, by dotted name. It is empty if that file is gone."""
    if (file := location.file("config.json", download=False)) is None:
        return {}
    try:
        return dict(_flattened(json.loads(file.read_bytes())))
    except ValueError:  # it was damaged after loading, which must not stop a save
        return {}


def was_resized(base: PreTrainedModel, stored: Mapping[str, Any]) -> bool:
    size = vocabulary_size(base.config)
    return bool(stored.get("text_config.vocab_size", stored.get("vocab_size", size)) != size)


def generation_fields(base: PreTrainedModel) -> Fields | None:
    config = getattr(base, "generation_config", None) if base.can_generate() else None
    if config is None:
        return None
    return _as_json({name: value for name, value in config.to_diff_dict().items() if name != "compile_config"})


def _config_changes(base: PreTrainedModel, location: Location | None) -> Fields:
    """Without a stored config to compare with, every field counts as changed."""
    fields = _config_fields(base.config)
    if any(record.pinned.has_untied for record in records_in(base)):  # loading the lower adapter unties them again
        fields["tie_word_embeddings"] = True
    if location is None:
        return fields
    stored = _config_fields(type(base.config).from_pretrained(location.path, **location.options, local_files_only=True))
    return {name: value for name, value in fields.items() if name not in stored or stored[name] != value}


def _config_fields(config: PretrainedConfig) -> Fields:
    return dict(_flattened(_as_json(config.to_dict())))


def _flattened(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        if name in PASSING_FIELDS or name.startswith("_"):
            continue
        if isinstance(value, dict) and "model_type" in value:  # the config of one tower
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _as_json(fields: Fields) -> Fields:
    """A script can hang any object on a config, and that must not stop a save."""
    converted: Fields = json.loads(json.dumps(fields, default=str, skipkeys=True))
    return converted


def _replaced_modules(base: PreTrainedModel, adapter_name: str, is_resized: bool) -> tuple[str, ...]:
    """The key prefixes of modules whose weights come from an adapter's file. In the base they may be random."""
    modules = embedding_tables(base) if is_resized else []
    modules += [module for record in records_in(base) for module in record.pinned.extras]  # of the adapter below
    for extra in extra_modules.extras_in(base):
        if extra_modules.token_layer(extra) is None and adapter_name in extra_modules.adapter_names(extra):
            modules.append(extra)
    return tuple(plain_key(f"{path}.") for path, module in base.named_modules() if module in modules)
