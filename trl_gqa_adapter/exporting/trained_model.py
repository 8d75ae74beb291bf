"""The model that is to be exported, whole and in full precision, from a saved adapter or from memory."""

import json
import os
import tempfile
from dataclasses import dataclass
from typing import Any

import peft
from torch import nn
from transformers import PreTrainedModel

from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.exporting.rebuilding import base_location, rebuild
from trl_gqa_adapter.exporting.side_files import SideFiles
from trl_gqa_adapter.exporting.stages import Choices, check_is_foldable, stages_of
from trl_gqa_adapter.models import history
from trl_gqa_adapter.models.base_weights import has_plain_weights, vocabulary_size
from trl_gqa_adapter.models.locations import Location
from trl_gqa_adapter.models.shards import is_sharded
from trl_gqa_adapter.stacking.stages import active_configs, configs_below
from trl_gqa_adapter.storage.base_record import describe_base, generation_fields, stored_config, was_resized
from trl_gqa_adapter.storage.config_file import recorded_base
from trl_gqa_adapter.tuner.extra_modules import other_methods_layers
from trl_gqa_adapter.tuner.record import record_of, records_in


@dataclass
class TrainedModel:
    model: PreTrainedModel  # with its adapters inside
    side_files: SideFiles
    generation: dict[str, Any] | None  # the fields of its generation config


def from_folder(adapter: str, choices: Choices) -> TrainedModel:
    stages = stages_of(adapter, choices.below)
    record = recorded_base(stages[-1].config)
    location = base_location(stages, record, choices.base)
    model = history.bare_model(rebuild(stages, record, location, choices))
    side_files = SideFiles([choices.tokenizer, *(Location(stage.source) for stage in stages[::-1])], location)
    _check_added_tokens(model, side_files, location)
    generation = record.generation_config or generation_fields(model)
    if generation is not None and (file := Location(adapter).file("generation_config.json")) is not None:
        try:
            generation = json.loads(file.read_bytes())
        except ValueError as error:
            raise AdapterError(f"{file} is truncated or corrupt: {error}") from error
    if record.model_class is None:
        _take_padding_id(model, side_files)
    return TrainedModel(model, side_files, generation)


def _take_padding_id(model: PreTrainedModel, side_files: SideFiles) -> None:
    """For an adapter without a record. A classifier finds each row's last token by this id."""
    config = getattr(model.config, "text_config", model.config)
    padding = getattr(side_files.tokenizer, "pad_token_id", None)
    is_set_by_the_base = side_files.is_the_bases and getattr(config, "pad_token_id", None) is not None
    if padding is not None and padding < vocabulary_size(config) and not is_set_by_the_base:
        model.config.pad_token_id = config.pad_token_id = padding


def from_memory(live: nn.Module, choices: Choices) -> TrainedModel:
    if is_sharded(live):
        raise AdapterError("A sharded model cannot be exported. Call trainer.save_model(), and export that folder.")
    model, sources = history.bare_model(live), [choices.tokenizer]
    if not isinstance(model, PreTrainedModel):
        raise AdapterError(f"export takes a transformers model or an adapter's folder, not a {type(live).__name__}.")
    for config in (*active_configs(live).values(), *configs_below(live)):
        check_is_foldable(config)
        sources += [history.tokenizer_of(live, config), history.location_of(live, config)]
    location, generation = history.base_location(live), generation_fields(model)
    is_in_full = not getattr(model, "hf_quantizer", None) and all(map(has_plain_weights, model.modules()))
    if choices.base is not None or not is_in_full:
        model, location = _on_a_fresh_base(live, choices)
    side_files = SideFiles(sources, location)
    _check_added_tokens(model, side_files, location)
    return TrainedModel(model, side_files, generation)


def _on_a_fresh_base(live: peft.PeftModel, choices: Choices) -> tuple[PreTrainedModel, Location]:
    configs, record = active_configs(live), record_of(live)
    is_disabled = (record and not record.enabled) or any(each.disable_adapters for each in other_methods_layers(live))
    if len(configs) != 1 or is_disabled:
        raise AdapterError("To export onto a freshly loaded base, exactly one adapter must be active, and enabled.")
    ((name, config),) = configs.items()
    described, is_wrapped = describe_base(live, name, config.revision), isinstance(live, peft.PeftModel)
    with tempfile.TemporaryDirectory() as saved:
        live.save_pretrained(saved, **({"selected_adapters": [name]} if is_wrapped else {}))
        stages = stages_of(os.path.join(saved, name) if is_wrapped and name != "default" else saved, choices.below)
        location = history.base_location(live, config.revision)  # which, unlike the record, knows the cache's folder
        if choices.base is not None or location.cached_config() is None:
            location = base_location(stages, described, choices.base)
        fresh = history.bare_model(rebuild(stages, described, location, choices))
    _copy_strengths(live, fresh)
    return fresh, location


def _copy_strengths(live: nn.Module, fresh: nn.Module) -> None:
    """`rescale_adapter_scale` changes these, and a saved adapter does not hold them."""
    parts = ([part for record in records_in(each) for _, part in record.running_parts()] for each in (live, fresh))
    for own, twin in zip(*parts, strict=True):
        twin.strength = own.strength
    for (own, name), (twin, twins_name) in zip(_running_loras(live), _running_loras(fresh), strict=True):
        twin[twins_name] = own[name]


def _running_loras(model: nn.Module) -> list[tuple[dict[str, float], str]]:
    """For each layer's running LoRA: the layer's multipliers, and its name among them."""
    layers = (layer for layer in other_methods_layers(model) if isinstance(layer, peft.tuners.lora.LoraLayer))
    return [(layer.scaling, name) for layer in layers for name in layer.active_adapters if name in layer.scaling]


def _check_added_tokens(model: PreTrainedModel, side_files: SideFiles, base: Location) -> None:
    if side_files.is_the_bases and was_resized(model, stored_config(base)):
        raise AdapterError(
            "Tokens were added to this model, and only the base's tokenizer was found. Save yours in the adapter's "
            "folder, or give it as `tokenizer`."
        )
