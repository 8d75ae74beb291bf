"""Finds the projections and norms of a decoder layer whose outputs LLaMA-Adapter V2 scales."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn

from trl_gqa_adapter.models.decoder import base_of, unwrapped

MIXTURE_PARTS = ("experts", "router")


@dataclass
class Site:
    path: str  # within the layer
    module: nn.Module
    output_shape: tuple[int, ...]
    input_width: int | None  # None for a norm


def sites_of(layer: nn.Module) -> Iterator[Site]:
    for name, child in unwrapped(layer).named_children():
        yield from _sites(name, child)


def _sites(path: str, module: nn.Module) -> Iterator[Site]:
    module = base_of(module)
    kind, weight = type(module).__name__, module._parameters.get("weight")
    inputs, outputs = getattr(module, "in_features", None), getattr(module, "out_features", None)
    if isinstance(inputs, int) and isinstance(outputs, int):  # which quantized projections have too
        yield Site(path, module, (outputs,), inputs)
    elif "Norm" in kind and isinstance(weight, Tensor):
        yield Site(path, module, tuple(getattr(weight, "ds_shape", weight.shape)), None)
    elif "A_log" in module._parameters and "in_proj" in module._modules:
        # Mamba, whose fused kernels read its other weights without calling their modules.
        yield from _sites(f"{path}.in_proj", module.get_submodule("in_proj"))
    elif not isinstance(module, nn.ModuleList) and not module._modules.keys() & set(MIXTURE_PARTS):
        for name, child in module.named_children():
            yield from _sites(f"{path}.{name}", child)
