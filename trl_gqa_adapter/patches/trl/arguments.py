"""Wrappers that give TRL's ModelConfig its `gqa_adapter` key. Without that key, they change nothing."""

import dataclasses
import sys
from argparse import ArgumentParser
from collections.abc import Iterable
from typing import TYPE_CHECKING

import peft

from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.models.locations import Location
from trl_gqa_adapter.patches.call import Call
from trl_gqa_adapter.patches.trl.continuing import REQUEST, AdapterPath, Request
from trl_gqa_adapter.storage.config_file import CONFIG_FILE
from trl_gqa_adapter.tuner.config import AdaptionPromptConfig, is_prompt_config, own_configs

if TYPE_CHECKING:
    from trl import ModelConfig

SIZE_KEYS = {"gqa_adapter_len": "adapter_len", "gqa_adapter_layers": "adapter_layers"}
LORA_SWITCHES = ("use_rslora", "use_dora")
YAML_KEYS = "_keys_from_yaml"


def check_model_config(call: Call, options: "ModelConfig") -> None:
    call()
    if getattr(options, "gqa_adapter", None) is None:
        if sizes := [name for name in SIZE_KEYS if getattr(options, name, None) is not None]:
            raise AdapterError(f"{sizes[0]} was given without gqa_adapter, which chooses the method.")
        return
    changed = (field.name for field in dataclasses.fields(options) if getattr(options, field.name) != field.default)
    _check_no_lora_keys([name for name in changed if name.startswith("lora_") or name in LORA_SWITCHES])
    _requested_config(options)  # now, since a script may load the model before it asks for the config


def _check_no_lora_keys(keys: list[str]) -> None:
    if keys:
        raise AdapterError(f"gqa_adapter replaces LoRA, so {', '.join(keys)} would have no effect. Delete that.")


def note_yaml_keys(call: Call, parser: ArgumentParser) -> object:
    setattr(parser, YAML_KEYS, list(call.kwargs))
    return call()


def parse(call: Call, parser: ArgumentParser, args: Iterable[str] | None = None) -> object:
    """The result cannot show that a key was set to its default, as `lora_r: 16` is."""
    words, result = list(args or sys.argv[1:]), call()
    if any(getattr(each, "gqa_adapter", None) for each in result):
        flags = (word[2:].partition("=")[0].replace("-", "_") for word in words if word.startswith("--"))
        _check_no_lora_keys([key for key in (*getattr(parser, YAML_KEYS, ()), *flags) if key.startswith("lora_")])
    return result


def get_peft_config(call: Call) -> object:
    options = next(iter((*call.args, *call.kwargs.values())), None)  # its parameter's name differs between releases
    return call() if getattr(options, "gqa_adapter", None) is None else _requested_config(options)


def _requested_config(options: "ModelConfig") -> AdaptionPromptConfig:
    """A new adapter's, or that of the one in `model_name_or_path`, which is then marked as an adapter's path."""
    methods: dict[str, type[AdaptionPromptConfig]] = {"adaption_prompt": AdaptionPromptConfig, **own_configs()}
    if options.gqa_adapter not in list(methods):
        raise AdapterError(f"gqa_adapter must be one of {', '.join(methods)}, not {options.gqa_adapter!r}.")
    sizes = {field: value for key, field in SIZE_KEYS.items() if (value := getattr(options, key)) is not None}
    config, request = methods[options.gqa_adapter](task_type="CAUSAL_LM", **sizes), Request()
    source = Location.of_call(options.model_name_or_path or "", {"revision": options.model_revision})
    if source.file(CONFIG_FILE) is not None:
        saved = peft.PeftConfig.from_pretrained(source.path, **source.options)
        options.model_name_or_path = AdapterPath(source.path)
        options.model_name_or_path.base = saved.base_model_name_or_path
        if is_prompt_config(saved):  # another method's is stacked on
            if type(saved) is not type(config):
                name = next(name for name, each in methods.items() if each is type(saved))
                raise AdapterError(
                    f"{source} holds an adapter of another kind. To go on with it, set gqa_adapter: {name}."
                )
            _check_sizes(saved, sizes, source)
            config, request = dataclasses.replace(saved, inference_mode=False), Request(source)
    vars(config)[REQUEST] = request
    return config


def _check_sizes(saved: AdaptionPromptConfig, sizes: dict[str, int], source: Location) -> None:
    for key, field in SIZE_KEYS.items():
        if sizes.get(field, getattr(saved, field)) != getattr(saved, field):
            raise AdapterError(f"The adapter in {source} has {key}: {getattr(saved, field)}, which cannot be changed.")
