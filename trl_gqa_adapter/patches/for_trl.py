"""What is patched in TRL, and why."""

from collections.abc import Iterator
from dataclasses import field
from importlib import import_module
from types import ModuleType

from trl_gqa_adapter import integrations as wrappers
from trl_gqa_adapter.patches.edits import (
    Edit,
    Patch,
    WrapAttribute,
    WrapFunction,
    add_dataclass_fields,
    own_function,
    require,
)
from trl_gqa_adapter.patches.for_transformers import config_class

METHOD_NAMES = ("adaption_prompt", "llama_adapter", "llama_adapter_v2")
# Later releases write every trainer's card in the first of these.
TRAINER_MODULES = [f"trl.trainer.{name}_trainer" for name in ("base", "sft", "dpo", "kto", "grpo", "reward")]


def amend_trainers_cards(module: ModuleType) -> Iterator[Edit]:
    for each in dict.fromkeys(value for value in vars(module).values() if isinstance(value, type)):
        if each.__module__ == module.__name__ and "create_model_card" in vars(each):
            yield WrapAttribute(each, "create_model_card", lambda: wrappers.model_cards.for_trainer)


def extend_model_config(module: ModuleType) -> Iterator[Edit]:
    config = require(module, "ModelConfig")
    method = {"help": "Train this adapter, in place of LoRA.", "choices": list(METHOD_NAMES)}
    yield from add_dataclass_fields(
        config,
        [
            ("gqa_adapter", str | None, field(default=None, metadata=method)),
            ("gqa_adapter_len", int | None, field(default=None, metadata={"help": "Prompt tokens in each layer."})),
            ("gqa_adapter_layers", int | None, field(default=None, metadata={"help": "Top layers with a prompt."})),
        ],
    )
    yield WrapAttribute(config, "__post_init__", lambda: wrappers.trl_arguments.check_model_config)


def honour_model_config(module: ModuleType) -> Iterator[Edit]:
    if hasattr(module, "get_peft_config"):
        yield WrapFunction(own_function(module, "get_peft_config"), lambda: wrappers.trl_arguments.get_peft_config)
        config = config_class(import_module("transformers.configuration_utils"))
        yield WrapAttribute(config, "get_config_dict", lambda: wrappers.trl_arguments.get_config_dict)


def watch_parser(module: ModuleType) -> Iterator[Edit]:
    parser = require(module, "TrlParser")
    yield WrapAttribute(parser, "set_defaults_with_config", lambda: wrappers.trl_arguments.note_yaml_keys)
    yield WrapAttribute(parser, "parse_args_and_config", lambda: wrappers.trl_arguments.parse)


def support_gqa_adapter(module: ModuleType) -> Iterator[Edit]:
    return ARGUMENT_EDITS[module.__name__](module)


ARGUMENT_EDITS = {
    "trl.trainer.model_config": extend_model_config,
    "trl.trainer.utils": honour_model_config,
    "trl.scripts.utils": watch_parser,
}
PATCHES = [
    Patch(
        "trl.gqa_adapter",
        "TRL's command line and ModelConfig can choose only LoRA",
        list(ARGUMENT_EDITS),
        support_gqa_adapter,
    ),
    Patch(
        "trl.model_card",
        "a trainer's model card does not say what loads the adapter, and its quick start fails",
        ["transformers.trainer", *TRAINER_MODULES],
        amend_trainers_cards,
    ),
]
