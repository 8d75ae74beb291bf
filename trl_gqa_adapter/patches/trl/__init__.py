"""What is patched in TRL, and why."""

from collections.abc import Iterator
from dataclasses import field
from types import ModuleType
from typing import TYPE_CHECKING

from trl_gqa_adapter.patches.edits import Edit, WrapAttribute, add_dataclass_fields, require
from trl_gqa_adapter.patches.table import Patch, function, later, method, only_in
from trl_gqa_adapter.patches.transformers import get_config_dict

if TYPE_CHECKING:
    from . import arguments, cards, continuing
else:
    arguments, cards, continuing = later(__name__, "arguments cards continuing")

MODEL_CONFIG, UTILS, SCRIPTS = "trl.trainer.model_config", "trl.trainer.utils", "trl.scripts.utils"
# Later releases write every trainer's card in the first of these.
TRAINER_MODULES = [f"trl.trainer.{name}_trainer" for name in ("base", "sft", "dpo", "kto", "grpo", "reward")]
KEYS = {
    "gqa_adapter": (str | None, "The adapter to train in place of LoRA, such as llama_adapter_v2."),
    "gqa_adapter_len": (int | None, "Prompt tokens in each layer."),
    "gqa_adapter_layers": (int | None, "Top layers with a prompt."),
}


def model_config_keys(module: ModuleType) -> Iterator[Edit]:
    fields = [(name, kind, field(default=None, metadata={"help": text})) for name, (kind, text) in KEYS.items()]
    return add_dataclass_fields(require(module, "ModelConfig"), fields)


def get_peft_model(peft: ModuleType) -> Iterator[Edit]:
    home = "mapping_func" if hasattr(peft, "mapping_func") else "mapping"
    yield from function(f"{home}.get_peft_model", lambda: continuing.get_peft_model)(peft)


def trainers_cards(module: ModuleType) -> Iterator[Edit]:
    for each in dict.fromkeys(value for value in vars(module).values() if isinstance(value, type)):
        if each.__module__ == module.__name__ and "create_model_card" in vars(each):
            yield WrapAttribute(each, "create_model_card", lambda: cards.create_model_card)


PATCHES = [
    Patch(
        "trl.gqa_adapter",
        "TRL's command line and ModelConfig can choose only LoRA",
        [MODEL_CONFIG, UTILS, SCRIPTS],
        [
            only_in(MODEL_CONFIG, model_config_keys),
            only_in(MODEL_CONFIG, method("ModelConfig.__post_init__", lambda: arguments.check_model_config)),
            only_in(MODEL_CONFIG, get_config_dict(lambda: continuing.get_config_dict)),
            only_in(UTILS, function("get_peft_config", lambda: arguments.get_peft_config, optional=True)),
            only_in(SCRIPTS, method("TrlParser.set_defaults_with_config", lambda: arguments.note_yaml_keys)),
            only_in(SCRIPTS, method("TrlParser.parse_args_and_config", lambda: arguments.parse)),
        ],
    ),
    Patch(
        "peft.gqa_adapter",
        "an adapter that TRL's gqa_adapter asked for takes its task from the model, and goes on from a saved one",
        ["peft"],
        [get_peft_model],
    ),
    Patch(
        "trl.model_card",
        "a trainer's model card does not say what loads the adapter, and its quick start fails",
        ["transformers.trainer", *TRAINER_MODULES],
        [trainers_cards],
    ),
]
