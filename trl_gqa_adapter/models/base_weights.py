"""Reads what a new adapter needs to know from the base model, however that is quantized, offloaded or partitioned."""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from trl_gqa_adapter.models.decoder import base_of
from trl_gqa_adapter.models.norms import listed_offset
from trl_gqa_adapter.models.shards import gathered, is_dtensor, whole
from trl_gqa_adapter.models.sites import is_transposed, widths_of

INPUT_NORM_NAMES = ("input_layernorm", "operator_norm", "attention_layernorm", "attention_norm", "ln_1", "norm")
FP8_SCALE_NAMES = ("weight_scale_inv", "weight_scale")  # despite the first one's name, both multiply
SAMPLED_ROWS = 64
USUAL_WEIGHT_SIZE = 0.02


def compute_dtype(model: nn.Module) -> torch.dtype:
    """Read off the plain parameters: a quantized weight's dtype is that of its storage."""
    return next((weight.dtype for weight in model.parameters() if _is_unquantized(weight)), torch.float32)


def _is_unquantized(weight: Tensor) -> bool:
    return type(weight) is nn.Parameter and weight.is_floating_point() and weight.element_size() > 1


def has_plain_weights(module: nn.Module) -> bool:
    """Whether the module's own parameters hold their true values, and are not quantized, sharded or offloaded."""
    return all(_is_unquantized(weight) and not weight.is_meta for weight in module.parameters(recurse=False))


def vocabulary_size(config: PretrainedConfig) -> int:
    size: int = getattr(config, "text_config", config).vocab_size
    return size


def embedding_tables(model: PreTrainedModel) -> list[nn.Module]:
    """The input embeddings, and the language-model head if there is one."""
    return [table for table in (model.get_input_embeddings(), model.get_output_embeddings()) if table is not None]


def execution_device(module: nn.Module) -> torch.device:
    """An offloaded weight sits on the meta device, and accelerate's hook knows where it will run."""
    hooks = (getattr(part, "_hf_hook", None) for part in module.modules())
    planned = [device for hook in hooks if (device := getattr(hook, "execution_device", None)) is not None]
    present = [parameter.device for parameter in module.parameters() if not parameter.is_meta]
    return torch.device(next(iter(planned + present), "cpu"))


def input_norm(layer: nn.Module) -> Any:
    norm = next((getattr(layer, name) for name in INPUT_NORM_NAMES if hasattr(layer, name)), None)
    return None if norm is None else base_of(norm)


@torch.no_grad()
def input_unit(layer: nn.Module) -> float:
    """The power of two nearest to the size of what the layer's input norm puts out, or 1 if that is unknown."""
    if (norm := input_norm(layer)) is None:
        return 1.0
    with gathered(norm):
        weight, bias = _values(norm, "weight"), _values(norm, "bias")
        if weight is None:
            return 1.0
        output = weight.float().flatten() + listed_offset(norm)
        output[::2] *= -1  # as for an input of zero mean and unit size
        size = (output if bias is None else output + bias.flatten()).square().mean().sqrt().item()
    return _nearest_power_of_two(size) or 1.0


def _values(module: Any, name: str) -> Tensor | None:
    tensor = getattr(module, name, None)
    if isinstance(tensor, Tensor) and tensor.is_meta:
        offloaded = getattr(getattr(module, "_hf_hook", None), "weights_map", None)
        tensor = None if offloaded is None else offloaded[name]
    return whole(tensor) if isinstance(tensor, Tensor) else None


@torch.no_grad()
def weight_unit(projection: nn.Module, config: object) -> float:
    """The power of two nearest to the size of its weights, or if they cannot be read to the size they began with."""
    with gathered(projection):
        matrix = _readable_weight(projection)
        size = (
            0.0 if matrix is None else matrix[:: -(-len(matrix) // SAMPLED_ROWS)].float().square().mean().sqrt().item()
        )
    usual = getattr(config, "initializer_range", None) or USUAL_WEIGHT_SIZE
    return _nearest_power_of_two(size) or _nearest_power_of_two(usual) or 1.0


def _nearest_power_of_two(size: float) -> float | None:
    return 2.0 ** round(math.log2(size)) if 0 < size < math.inf else None


@torch.no_grad()
def projection_matrix(attention: nn.Module, name: str) -> Tensor | None:
    """A copy of this projection's weight, or None if the layer has none of its own or it cannot be read."""
    projection = getattr(attention, name, None)
    if projection is None:
        return None
    with gathered(projection):
        matrix = _readable_weight(base_of(projection))
        return None if matrix is None else matrix.to(torch.float32, copy=True)


def _readable_weight(projection: Any) -> Tensor | None:
    if not isinstance(getattr(projection, "weight", None), Tensor) or projection.weight.is_meta:
        return None
    matrix = _dequantized(projection)
    matrix = matrix.T if matrix is not None and is_transposed(projection) else matrix
    return matrix if matrix is not None and matrix.shape[::-1] == widths_of(projection) else None


def _times_its_scales(codes: Tensor, projection: nn.Module) -> Tensor | None:
    """An FP8 weight has a scale for the whole of it, for each row, or for each block."""
    scales = next((each for name in FP8_SCALE_NAMES if (each := _values(projection, name)) is not None), None)
    if scales is None or codes.dim() != 2 or not scales.is_floating_point():
        return None
    scales = scales.float().reshape(len(scales) if scales.dim() else 1, -1)
    sizes = [math.ceil(size / count) for size, count in zip(codes.shape, scales.shape, strict=True)]
    rows, columns = getattr(projection, "block_size", None) or sizes
    by_element = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: len(codes), : codes.shape[1]]
    return codes.float() * by_element if by_element.shape == codes.shape else None


def _dequantized(projection: Any) -> Tensor | None:
    weight = projection.weight
    state = getattr(weight, "quant_state", None)
    if weight.is_floating_point() and weight.element_size() == 1:
        return _times_its_scales(whole(weight), projection)
    # bitsandbytes quantizes a weight when it reaches its device, so one of its classes can still hold plain floats.
    if is_dtensor(weight):
        return whole(weight) if weight.is_floating_point() else None
    if state is None and weight.is_floating_point():
        return weight if type(weight).__name__ in ("Parameter", "Params4bit", "Int8Params") else None
    import peft  # only here: serving an exported model needs the rest of this module, and no peft

    dequantize = getattr(getattr(peft.utils, "integrations", None), "dequantize_bnb_weight", None)  # from peft 0.10
    is_rearranged = getattr(state, "packing_format_for_cpu", False)  # by inference on some CPUs
    if dequantize is None or is_rearranged or type(weight).__name__ not in ("Params4bit", "Int8Params"):
        return None
    if state is not None:  # when loading for FSDP, the packed values wait on the CPU and their state on the GPU
        weight = copy.copy(weight)
        weight.data = weight.data.to(getattr(state, "absmax", weight).device)
    matrix: Tensor = dequantize(weight, getattr(projection, "state", None))
    return matrix
