"""Wrappers of the methods of LoRA's tuner and its kin, for a model that also has an adapter of ours."""

from torch import nn

from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.models.history import note_merge
from trl_gqa_adapter.parts.scale import has_scales
from trl_gqa_adapter.patches.call import Call
from trl_gqa_adapter.stacking.covering import uncover
from trl_gqa_adapter.tuner.extra_modules import other_methods_layers
from trl_gqa_adapter.tuner.record import record_of


def merge_adapter(call: Call, tuner: nn.Module) -> object:
    if (record := record_of(tuner)) is not None and has_scales(record.part_plans):
        raise AdapterError(
            "This adapter cannot be merged while a LlamaAdapterV2Config scales the same projections: the scales would "
            "then apply to it too. Keep the two apart, or merge the V2 adapter before you stack on it."
        )
    return call()


def merge_and_unload(call: Call, tuner: nn.Module) -> object:
    """In a quantized base, nothing but the note would show the merge afterwards."""
    model = merge_adapter(call, tuner)
    note_merge(tuner)
    return model


def unload(call: Call, tuner: nn.Module) -> object:
    if any(layer.merged for layer in other_methods_layers(tuner)):  # which stays in the weights
        note_merge(tuner)
    model = call()
    record = record_of(model)
    if record is not None and record.is_covered and not other_methods_layers(model):
        uncover(model, record)
    return model
