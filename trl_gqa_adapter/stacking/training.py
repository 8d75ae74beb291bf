"""Refuses to train two methods at once, since only one of them would be saved."""

import torch
from torch import nn

from trl_gqa_adapter.compat import is_compiling
from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.tuner.extra_modules import other_methods_layers
from trl_gqa_adapter.tuner.peft_tuner import tuner_of
from trl_gqa_adapter.tuner.record import ATTRIBUTE, Record, records_in


def trains_other_methods(model: nn.Module) -> bool:
    holders = (getattr(layer, name) for layer in other_methods_layers(model) for name in layer.adapter_layer_names)
    return any(parameter.requires_grad for holder in holders for parameter in holder.parameters())


def check_one_method_trains(model: nn.Module, record: Record) -> None:
    trainable = (name for name, adapter in record.adapters.items() for p in adapter.parameters() if p.requires_grad)
    name = next(trainable, None)
    if name is not None and (record.is_covered or trains_other_methods(model)):
        raise AdapterError(
            f"The adaption prompt {name!r} is trainable together with an adapter of another method, and only one of "
            "them would be saved. Freeze one, and train them as two stages (docs/stacking.md)."
        )


def check_training_can_be_saved(model: nn.Module) -> None:
    for record in records_in(model):
        check_one_method_trains(model, record)
    if tuner_of(model) is not None and trains_other_methods(model):
        raise AdapterError(
            "An adapter of another method is trainable inside this PeftModel, which saves only its adaption prompts. "
            "Freeze that adapter, or stack it on the prompt with get_peft_model (docs/stacking.md)."
        )


def check_before_training_pass(decoder_owner: nn.Module, args: object) -> None:
    """A hook, so that a training loop of the user's own is refused before its first step too."""
    if decoder_owner.training and torch.is_grad_enabled() and not is_compiling():
        check_one_method_trains(decoder_owner, vars(decoder_owner)[ATTRIBUTE])
