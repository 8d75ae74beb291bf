"""What is patched in peft, and why."""

import dataclasses
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING

import wrapt

from trl_gqa_adapter.patches.call import run_wrapper
from trl_gqa_adapter.patches.edits import Edit, SetAttribute, SetItem, WrapAttribute, add_dataclass_fields, require
from trl_gqa_adapter.patches.table import Patch, function, later, method

if TYPE_CHECKING:
    from . import adapters, config, helpers, loading, stacking, weights
else:
    adapters, config, helpers, loading, stacking, weights = later(
        __name__, "adapters config helpers loading stacking weights"
    )


def tuner_class(peft: ModuleType) -> Iterator[Edit]:
    from trl_gqa_adapter.compat import tuner_registry  # this needs torch

    # A proxy, so that PEFT still finds the stock class's own methods, which GPT-2 needs.
    proxy = wrapt.FunctionWrapper(
        require(peft, "AdaptionPromptModel"),
        lambda stock, _, args, kwargs: run_wrapper(adapters.build_tuner, stock, args, kwargs),
    )
    yield SetItem(tuner_registry(), peft.PeftType.ADAPTION_PROMPT, proxy)


def config_fields(peft: ModuleType) -> Iterator[Edit]:
    added = ("modules_to_save", "trainable_token_indices")
    stock = require(peft, "AdaptionPromptConfig")
    return add_dataclass_fields(stock, [(name, object, dataclasses.field(default=None)) for name in added])


def missing_delete_adapter(peft: ModuleType) -> Iterator[Edit]:
    def delete_adapter(model: object, adapter_name: str) -> None:
        adapters.delete_adapter(model, adapter_name)

    if not hasattr(peft.PeftModel, "delete_adapter"):
        yield SetAttribute(peft.PeftModel, "delete_adapter", delete_adapter)


def other_methods_tuners(peft: ModuleType) -> Iterator[Edit]:
    from trl_gqa_adapter.compat import tuner_registry  # this needs torch

    for tuner in dict.fromkeys(cls for each in tuner_registry().values() for cls in getattr(each, "__mro__", ())):
        if "unload" in vars(tuner):
            yield WrapAttribute(tuner, "unload", lambda: stacking.unload)
        if "merge_adapter" in vars(tuner):
            yield WrapAttribute(tuner, "merge_adapter", lambda: stacking.merge_adapter)
        if "merge_and_unload" in vars(tuner):
            yield WrapAttribute(tuner, "merge_and_unload", lambda: stacking.merge_and_unload)


def saving_a_plain_model(peft: ModuleType) -> Iterator[Edit]:
    """It is transformers' method, but only a user of peft can have an adapter to save."""
    plain = require(sys.modules["transformers"], "PreTrainedModel")
    yield WrapAttribute(plain, "save_pretrained", lambda: weights.save_plain_model)


PATCHES = [
    Patch(
        "peft.tuner",
        "the stock tuner groups heads wrongly, runs projections twice, trains in bf16 and hides TRL's forward",
        ["peft"],
        [
            tuner_class,
            method("PeftModel.__init__", lambda: adapters.init),
            method("PeftMixedModel.__init__", lambda: adapters.init, optional=True),
            function("mapping.inject_adapter_in_model", lambda: adapters.inject_adapter_in_model),
        ],
    ),
    Patch(
        "peft.config",
        "AdaptionPromptConfig lacks modules_to_save, and older releases cannot read newer ones' files",
        ["peft"],
        [
            config_fields,
            method("config.PeftConfigMixin.save_pretrained", lambda: config.save_pretrained),
            method("config.PeftConfigMixin.from_json_file", lambda: config.from_json_file),
            method("config.PeftConfigMixin.from_pretrained", lambda: config.from_pretrained),
        ],
    ),
    Patch(
        "peft.weights",
        "saves each named adapter under stock PEFT's keys, with a record of what it was trained on",
        ["peft"],
        [
            function("utils.save_and_load.get_peft_model_state_dict", lambda: weights.get_state_dict),
            function("utils.save_and_load.set_peft_model_state_dict", lambda: weights.set_state_dict),
            method("PeftModel.save_pretrained", lambda: weights.save_peft_model),
            saving_a_plain_model,
        ],
    ),
    Patch(
        "peft.loading",
        "a damaged adapter, or one for another base, loads in silence or leaves the model half changed",
        ["peft"],
        [
            method("PeftModel.from_pretrained", lambda: loading.from_pretrained),
            method("PeftModel.load_adapter", lambda: loading.into_peft_model),
            method("auto._BaseAutoPeftModel.from_pretrained", lambda: loading.auto_from_pretrained),
        ],
    ),
    Patch(
        "peft.adapters",
        "adding, disabling or deleting one adapter disturbs the others",
        ["peft"],
        [
            method("PeftModel.add_adapter", lambda: adapters.add_adapter),
            method("PeftModel.disable_adapter", lambda: adapters.disable_adapter),
            method("peft_model._set_adapter", lambda: adapters.switch_extras),
            missing_delete_adapter,
        ],
    ),
    Patch(
        "peft.stacking",
        "merging or unloading a LoRA ignores an adaption prompt or V2's scales on the same model",
        ["peft"],
        [other_methods_tuners],
    ),
    Patch(
        "peft.helpers",
        "hotswap_adapter and rescale_adapter_scale know only LoRA",
        ["peft.helpers", "peft.utils.hotswap"],
        [
            function("hotswap_adapter", lambda: helpers.hotswap_adapter, optional=True),
            function("rescale_adapter_scale", lambda: helpers.rescale_adapter_scale, optional=True),
        ],
    ),
    Patch(
        "peft.model_card",
        "the model card does not say what loads the adapter",
        ["peft"],
        [method("PeftModel.create_or_update_model_card", lambda: weights.write_model_card)],
    ),
]
