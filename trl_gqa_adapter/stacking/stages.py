"""Finds the configs of a model's running adapters, stage by stage."""

import peft
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from trl_gqa_adapter.models.history import bare_model
from trl_gqa_adapter.parts.layer import as_names
from trl_gqa_adapter.tuner.config import PeftConfig
from trl_gqa_adapter.tuner.record import record_of

PEFT_MODELS = (peft.PeftModel, getattr(peft, "PeftMixedModel", peft.PeftModel))


def active_configs(model: nn.Module) -> dict[str, PeftConfig]:
    """Those of the top stage, by name."""
    top: peft.PeftModel = next(iter(_peft_models(model)), bare_model(model))
    if isinstance(top, PEFT_MODELS):
        names = vars(top.base_model).get("active_adapter", top.active_adapter)  # only the tuner can name several
    else:
        names = next((each.active_adapter for each in top.modules() if isinstance(each, BaseTunerLayer)), [])
    configs = getattr(top, "peft_config", {})
    return {name: configs[name] for name in as_names(names) if name in configs}


def configs_below(model: nn.Module) -> list[PeftConfig]:
    """Those of the running adapters that the top stage is stacked on."""
    if (record := record_of(model)) is None:
        return []
    if record.is_covered:
        return [record.adapters[name].plan.config for name in record.below]
    configs = getattr([bare_model(model), *_peft_models(model)[1:]][-1], "peft_config", {})
    return [configs[name] for name in record.below if name in configs]


def _peft_models(model: nn.Module) -> list[nn.Module]:
    return [each for each in model.modules() if isinstance(each, PEFT_MODELS)]
