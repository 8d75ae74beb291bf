"""What is patched in peft, and why."""

import dataclasses
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import wrapt

from trl_gqa_adapter.patches.edits import (
    Edit,
    Patch,
    SetAttribute,
    SetItem,
    ours,
    require,
    wrap_attribute,
    wrap_everywhere,
)


def install_tuner(peft: ModuleType) -> Iterator[Edit]:
    from trl_gqa_adapter.adapter.compat import tuner_registry  # this needs torch

    # A proxy, so that PEFT still finds the stock class's own methods, which GPT-2 needs.
    tuner = wrapt.FunctionWrapper(require(peft, "AdaptionPromptModel"), ours("adapter.tuner.build_tuner"))
    yield SetItem(tuner_registry(), peft.PeftType.ADAPTION_PROMPT, tuner)
    yield wrap_everywhere(peft, "inject_adapter_in_model", ours("adapter.tuner.inject_adapter_in_model"))


def extend_config(peft: ModuleType) -> Iterator[Edit]:
    stock = require(peft, "AdaptionPromptConfig")
    added = ("modules_to_save", "trainable_token_indices")
    fields = [(name, Any, dataclasses.field(default=None)) for name in added]
    extended = dataclasses.make_dataclass(stock.__name__, fields, bases=(stock,))
    # The class is edited in place because the user's script may have imported it already.
    for name in ("__init__", "__repr__", "__eq__", "__dataclass_fields__", *added):
        yield SetAttribute(stock, name, vars(extended)[name])
    yield SetAttribute(stock, "save_pretrained", ours("adapter.config_file.save_config"))
    mixin = require(peft.config, "PeftConfigMixin")
    yield wrap_attribute(mixin, "from_json_file", ours("adapter.config_file.read_json"))
    yield wrap_attribute(mixin, "from_pretrained", ours("adapter.config_file.load_config"))


def translate_weights(peft: ModuleType) -> Iterator[Edit]:
    yield wrap_everywhere(peft, "get_peft_model_state_dict", ours("adapter.weights.get_state_dict"))
    yield wrap_everywhere(peft, "set_peft_model_state_dict", ours("adapter.weights.set_state_dict"))


def check_before_loading(peft: ModuleType) -> Iterator[Edit]:
    model = require(peft, "PeftModel")
    yield wrap_attribute(model, "from_pretrained", ours("adapter.loading.checked_from_pretrained"))
    yield wrap_attribute(model, "load_adapter", ours("adapter.loading.checked_load_adapter"))


def manage_adapters(peft: ModuleType) -> Iterator[Edit]:
    model = require(peft, "PeftModel")
    yield wrap_attribute(model, "add_adapter", ours("adapter.in_peft_model.add_adapter"))
    yield wrap_attribute(model, "disable_adapter", ours("adapter.in_peft_model.disable_adapter"))
    if not hasattr(model, "delete_adapter"):
        yield SetAttribute(model, "delete_adapter", ours("adapter.in_peft_model.delete_adapter"))


PATCHES = [
    Patch(
        "peft.tuner",
        "the stock tuner groups heads wrongly, runs projections twice, trains in bf16 and hides TRL's forward",
        ["peft"],
        install_tuner,
    ),
    Patch(
        "peft.config",
        "AdaptionPromptConfig lacks modules_to_save, and older releases cannot read newer ones' files",
        ["peft"],
        extend_config,
    ),
    Patch(
        "peft.weights",
        "saves and loads each named adapter under stock PEFT's keys",
        ["peft"],
        translate_weights,
    ),
    Patch(
        "peft.loading",
        "a damaged adapter, or one for another base, loads in silence or leaves the model half changed",
        ["peft"],
        check_before_loading,
    ),
    Patch(
        "peft.adapters",
        "adding, disabling or deleting one adapter disturbs the others",
        ["peft"],
        manage_adapters,
    ),
]
