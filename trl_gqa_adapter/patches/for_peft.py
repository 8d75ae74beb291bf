"""What is patched in peft, and why."""

import dataclasses
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import wrapt

from trl_gqa_adapter import integrations as wrappers
from trl_gqa_adapter.patches.edits import (
    Edit,
    Patch,
    SetAttribute,
    SetItem,
    WrapAttribute,
    WrapFunction,
    add_dataclass_fields,
    own_function,
    require,
)


def install_tuner(peft: ModuleType) -> Iterator[Edit]:
    from trl_gqa_adapter.compat import tuner_registry  # this needs torch

    def build(stock: Any, _: None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        return wrappers.peft_functions.build_tuner(stock, *args, **kwargs)

    # A proxy, so that PEFT still finds the stock class's own methods, which GPT-2 needs.
    tuner = wrapt.FunctionWrapper(require(peft, "AdaptionPromptModel"), build)
    yield SetItem(tuner_registry(), peft.PeftType.ADAPTION_PROMPT, tuner)
    inject = own_function(require(peft, "mapping"), "inject_adapter_in_model")
    yield WrapFunction(inject, lambda: wrappers.peft_functions.inject_adapter_in_model)


def extend_config(peft: ModuleType) -> Iterator[Edit]:
    stock = require(peft, "AdaptionPromptConfig")
    added = ("modules_to_save", "trainable_token_indices")
    yield from add_dataclass_fields(stock, [(name, Any, dataclasses.field(default=None)) for name in added])
    mixin = require(peft.config, "PeftConfigMixin")
    yield WrapAttribute(mixin, "save_pretrained", lambda: wrappers.peft_config.save_pretrained)
    yield WrapAttribute(mixin, "from_json_file", lambda: wrappers.peft_config.from_json_file)
    yield WrapAttribute(mixin, "from_pretrained", lambda: wrappers.peft_config.from_pretrained)


def translate_weights(peft: ModuleType) -> Iterator[Edit]:
    module = require(peft.utils, "save_and_load")
    yield WrapFunction(
        own_function(module, "get_peft_model_state_dict"), lambda: wrappers.peft_functions.get_state_dict
    )
    yield WrapFunction(
        own_function(module, "set_peft_model_state_dict"), lambda: wrappers.peft_functions.set_state_dict
    )


def check_before_loading(peft: ModuleType) -> Iterator[Edit]:
    model, auto = require(peft, "PeftModel"), require(peft.auto, "_BaseAutoPeftModel")
    yield WrapAttribute(model, "from_pretrained", lambda: wrappers.peft_loading.from_pretrained)
    yield WrapAttribute(model, "load_adapter", lambda: wrappers.peft_loading.load_adapter)
    yield WrapAttribute(auto, "from_pretrained", lambda: wrappers.peft_loading.auto_from_pretrained)
    yield WrapAttribute(peft.peft_model, "load_peft_weights", lambda: wrappers.peft_loading.load_weights)


def manage_adapters(peft: ModuleType) -> Iterator[Edit]:
    model = require(peft, "PeftModel")
    yield WrapAttribute(model, "add_adapter", lambda: wrappers.peft_model.add_adapter)
    yield WrapAttribute(model, "disable_adapter", lambda: wrappers.peft_model.disable_adapter)
    yield WrapAttribute(peft.peft_model, "_set_adapter", lambda: wrappers.peft_model.switch_wrappers)
    if not hasattr(model, "delete_adapter"):

        def delete_adapter(self: object, *args: Any, **kwargs: Any) -> object:
            return wrappers.peft_model.delete_adapter(self, *args, **kwargs)

        yield SetAttribute(model, "delete_adapter", delete_adapter)


def keep_stages_apart(peft: ModuleType) -> Iterator[Edit]:
    from trl_gqa_adapter.compat import tuner_registry  # this needs torch

    model = require(peft, "PeftModel")
    for owner in (model, *filter(None, [getattr(peft, "PeftMixedModel", None)])):
        yield WrapAttribute(owner, "__init__", lambda: wrappers.peft_model.init)
    yield WrapAttribute(model, "save_pretrained", lambda: wrappers.peft_model.save_pretrained)
    for tuner in dict.fromkeys(cls for each in tuner_registry().values() for cls in getattr(each, "__mro__", ())):
        if "unload" in vars(tuner):
            yield WrapAttribute(tuner, "unload", lambda: wrappers.peft_functions.unload)
        if "merge_adapter" in vars(tuner):
            yield WrapAttribute(tuner, "merge_adapter", lambda: wrappers.peft_functions.merge)
        if "merge_and_unload" in vars(tuner):
            yield WrapAttribute(tuner, "merge_and_unload", lambda: wrappers.peft_functions.merge_and_unload)
    plain = require(sys.modules["transformers"], "PreTrainedModel")  # only a user of peft can have stacked anything
    yield WrapAttribute(plain, "save_pretrained", lambda: wrappers.transformers_adapters.save_pretrained)


def serve_model_config(peft: ModuleType) -> Iterator[Edit]:
    module = getattr(peft, "mapping_func", None) or require(peft, "mapping")
    yield WrapFunction(own_function(module, "get_peft_model"), lambda: wrappers.trl_adapters.get_peft_model)


def amend_card(peft: ModuleType) -> Iterator[Edit]:
    yield WrapAttribute(
        require(peft, "PeftModel"), "create_or_update_model_card", lambda: wrappers.model_cards.for_peft
    )


def extend_helpers(module: ModuleType) -> Iterator[Edit]:
    if hasattr(module, "hotswap_adapter"):
        yield WrapFunction(own_function(module, "hotswap_adapter"), lambda: wrappers.peft_helpers.hotswap_adapter)
    if hasattr(module, "rescale_adapter_scale"):
        rescale = own_function(module, "rescale_adapter_scale")
        yield WrapFunction(rescale, lambda: wrappers.peft_helpers.rescale_adapter_scale)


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
    Patch(
        "peft.stacking",
        "an adapter over another one trains, switches and saves parts of it, and later loads without it",
        ["peft"],
        keep_stages_apart,
    ),
    Patch(
        "peft.helpers",
        "hotswap_adapter and rescale_adapter_scale know only LoRA",
        ["peft.helpers", "peft.utils.hotswap"],
        extend_helpers,
    ),
    Patch(
        "peft.gqa_adapter",
        "an adapter that TRL's gqa_adapter asked for takes its task from the model, and goes on from a saved one",
        ["peft"],
        serve_model_config,
    ),
    Patch("peft.model_card", "the model card does not say what loads the adapter", ["peft"], amend_card),
]
