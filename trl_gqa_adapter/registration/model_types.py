"""Adds a model type that is not in the table."""

from collections.abc import Callable
from contextlib import ExitStack

from torch import nn

from trl_gqa_adapter.errors import AdapterError, UnsupportedModelError
from trl_gqa_adapter.models.base_weights import input_norm
from trl_gqa_adapter.models.decoder import find_decoder, model_types
from trl_gqa_adapter.models.families import FAMILIES, MODELING_MODULES, MULTIMODAL_TYPES, KeySource
from trl_gqa_adapter.models.norms import NORMS_THAT_ADD_ONE, measured_offset
from trl_gqa_adapter.patch_state import require_patches
from trl_gqa_adapter.patches import patch
from trl_gqa_adapter.registration.self_check import WrongLayoutError, check_model
from trl_gqa_adapter.tuner.record import record_of


def register_model_type(model: nn.Module) -> None:
    """Let this model's type take adaption prompts in this process, after a numeric self-check on the model itself.

    The check runs a few short forward passes and leaves the model as it was.

    Raises:
        UnsupportedModelError: The prompt would be wrong on this model. The message says why.
    """
    require_patches("register a model type")
    outer, text = model_types(model)
    if outer == "gpt2":
        raise UnsupportedModelError(outer, "it needs no registering", "It runs on stock PEFT's adaption prompt.")
    if record_of(model) is not None:
        raise AdapterError("register_model_type() takes the base model, before an adapter is added.")
    decoder = find_decoder(model)
    with ExitStack() as on_failure:
        for undo in _add_to_tables(outer, text, decoder.modeling_module.__name__):
            on_failure.callback(undo)
        patch()
        try:
            check_model(model, decoder)
        except WrongLayoutError as error:
            raise UnsupportedModelError(outer, str(error)) from None
        except Exception as error:
            raise UnsupportedModelError(outer, f"the self-check failed with {type(error).__name__}: {error}") from error
        on_failure.pop_all()
    for norm in map(input_norm, decoder.layers):
        if (weight := getattr(norm, "weight", None)) is not None and not weight.is_meta and measured_offset(norm):
            NORMS_THAT_ADD_ONE.add(type(norm).__name__)


def _add_to_tables(outer: str, text: str, module: str) -> list[Callable[[], object]]:
    """Returns the steps that take the additions back."""
    undo: list[Callable[[], object]] = []
    if module not in MODELING_MODULES:
        MODELING_MODULES.append(module)
        undo.append(lambda: MODELING_MODULES.remove(module))
    if text not in FAMILIES:
        FAMILIES[text] = KeySource.PROBE
        undo.append(lambda: FAMILIES.pop(text))
    if outer != text and outer not in MULTIMODAL_TYPES:
        MULTIMODAL_TYPES.add(outer)
        undo.append(lambda: MULTIMODAL_TYPES.remove(outer))
    return undo
