"""Finds the projections and norms of a decoder layer whose outputs LLaMA-Adapter V2 scales."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn

from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.models.decoder import base_children, base_of, unwrapped

MIXTURE_PARTS = ("experts", "router")
WIDTH_NAMES = (("in_features", "out_features"), ("infeatures", "outfeatures"), ("input_size", "output_size"))
TRANSPOSED_CLASSES = ("Conv1D", "EetqLinear")  # transformers' own, whose weight is (inputs, outputs)
PROJECTION_NAME = re.compile(r"(proj|fc\d?|dense\w*|query_key_value|c_attn)$")


@dataclass
class Site:
    path: str  # within the layer
    module: nn.Module
    output_shape: tuple[int, ...]
    input_width: int | None  # None for a norm


def widths_of(projection: nn.Module) -> tuple[int, int] | None:
    """Those of its input and output, for the linear classes that PEFT's LoRA knows, quantized or not."""
    for names in WIDTH_NAMES:
        inputs, outputs = (getattr(projection, name, None) for name in names)
        is_container = names[0] == "input_size" and base_children(projection)
        if isinstance(inputs, int) and isinstance(outputs, int) and not is_container:
            return inputs, outputs
    weight = getattr(projection, "weight", None) if is_transposed(projection) else None
    if not isinstance(weight, Tensor):
        return None
    inputs, outputs = getattr(weight, "ds_shape", weight.shape)
    return inputs, outputs


def is_transposed(projection: nn.Module) -> bool:
    return any(cls.__name__ in TRANSPOSED_CLASSES for cls in type(projection).__mro__)


def sites_of(layer: nn.Module) -> Iterator[Site]:
    for name, child in base_children(unwrapped(layer)).items():
        yield from _sites(name, child)


def _sites(path: str, module: nn.Module) -> Iterator[Site]:
    module = base_of(module)
    kind, weight = type(module).__name__, module._parameters.get("weight")
    if (widths := widths_of(module)) is not None:
        yield Site(path, module, (widths[1],), widths[0])
    elif "Norm" in kind and isinstance(weight, Tensor):
        yield Site(path, module, tuple(getattr(weight, "ds_shape", weight.shape)), None)
    elif "A_log" in module._parameters and "in_proj" in module._modules:
        # Mamba, whose fused kernels read its other weights without calling their modules.
        yield from _sites(f"{path}.in_proj", module.get_submodule("in_proj"))
    elif not isinstance(module, nn.ModuleList) and not module._modules.keys() & set(MIXTURE_PARTS):
        inside = [site for name, child in base_children(module).items() for site in _sites(f"{path}.{name}", child)]
        if not inside and _looks_like_a_projection(path, module):
            raise AdapterError(
                f"{path} is a {kind}, which looks like a projection but does not give its widths, so V2 cannot adapt "
                "it. Set its in_features and out_features, or load the base in another format."
            )
        yield from inside


def _looks_like_a_projection(path: str, module: nn.Module) -> bool:
    if isinstance(module, (nn.Identity, nn.Embedding, nn.Conv1d)) or "Norm" in type(module).__name__:
        return False
    saved = (tensor for name, tensor in module._buffers.items() if name not in module._non_persistent_buffers_set)
    has_matrix = any(tensor is not None and tensor.dim() == 2 for tensor in (*module._parameters.values(), *saved))
    return has_matrix or bool(PROJECTION_NAME.search(path)) or type(module).__name__.endswith("Linear")
