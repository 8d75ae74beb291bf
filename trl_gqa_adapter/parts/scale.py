"""The part that V2 adds to each projection and norm: y * (1 + scale) + up @ down @ x. It folds into their weights."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers.pytorch_utils import Conv1D

from trl_gqa_adapter.attention.reuse import reused
from trl_gqa_adapter.compat import Args, Kwargs
from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.models.base_weights import has_plain_weights, weight_unit
from trl_gqa_adapter.models.decoder import SLOT
from trl_gqa_adapter.models.norms import measured_offset
from trl_gqa_adapter.models.sites import Site, is_transposed, widths_of
from trl_gqa_adapter.parts.layer import layer_on
from trl_gqa_adapter.parts.part import Part, PartPlan, normal_draw
from trl_gqa_adapter.parts.scale_maths import scaled

SCALE, DOWN, UP = "adaption_scale", "adaption_down", "adaption_up"


class OutputScale(Part):
    linear_in = (SCALE, UP)


@dataclass
class ScalePlan(PartPlan):
    site: Site
    rank: int
    steps: dict[str, float]  # by the name of the tensor

    @property
    def slot(self) -> str:
        return SLOT  # a prompt's host is never a projection or a norm

    def shapes(self) -> dict[str, tuple[int, ...]]:
        outputs, inputs = self.site.output_shape, self.site.input_width
        low_rank = {DOWN: (self.rank, inputs), UP: (*outputs, self.rank)} if inputs and self.rank else {}
        return {SCALE: outputs, **low_rank}

    def build(self, will_be_overwritten: bool) -> OutputScale:
        values = self.zeros()
        if DOWN not in values:
            return OutputScale(values, self.steps)
        unit = self.earlier_unit() or weight_unit(self.host, self.decoder.config)
        return OutputScale({**values, DOWN: normal_draw(values[DOWN])}, self.steps, {UP: unit})

    def values_if_absent(self) -> dict[str, Tensor] | None:
        """Up to 0.3.0, a projection without `in_features` was passed over."""
        if self.site.input_width is None or hasattr(self.host, "in_features"):
            return None
        return {name: value for name, value in self.zeros().items() if name != DOWN}

    def attach(self, handles: list[RemovableHandle]) -> None:
        # First, so that anyone else's hook sees the output that the model goes on with.
        handles.append(self.host.register_forward_hook(apply_scales, with_kwargs=True, prepend=True))

    def prepare_fold(self, part: Part) -> Callable[[], None]:
        return _prepare_fold(part, self.host, self.path)


@torch.no_grad()
def _prepare_fold(part: Part, host: Any, path: str) -> Callable[[], None]:
    is_projection = widths_of(host) is not None
    if isinstance(getattr(host, "weight", None), Tensor) and (host.weight.is_meta or host.weight.numel() == 0):
        raise AdapterError(f"Cannot merge into {path}, which is offloaded or partitioned. Load the base whole.")
    is_plain = "weight" in host._parameters and has_plain_weights(host)
    if not is_plain or (is_projection and type(host).forward not in (nn.Linear.forward, Conv1D.forward)):
        raise AdapterError(
            f"Cannot merge into {path}, a {type(host).__name__} that is quantized or sharded. Load the base whole and "
            "in full precision, load the adapter onto it, and merge that."
        )
    scale, *low_rank = (value.to(host.weight.device, torch.float32) for value in part())
    offset = 0.0 if is_projection else measured_offset(host)
    if offset is None:
        raise AdapterError(f"Cannot merge into {path}: {type(host).__name__} does not multiply by its weight.")

    @torch.no_grad()
    def fold() -> None:
        stored = host.weight.T if is_transposed(host) else host.weight
        weight = stored.to(torch.promote_types(stored.dtype, torch.float32), copy=True)
        weight.mul_(1 + (scale[:, None] if is_projection else scale))
        if low_rank:
            weight.addmm_(low_rank[1].to(weight), low_rank[0].to(weight))
        stored.copy_(weight.add_(scale) if offset else weight)
        if isinstance(getattr(host, "bias", None), Tensor):
            host.bias.copy_(host.bias * (1 + scale))

    return fold


def apply_scales(host: nn.Module, args: Args, kwargs: Kwargs, output: Any) -> Any:
    if isinstance(output, tuple):  # Megatron's layers return their bias apart, if they have not added it
        return apply_scales(host, args, kwargs, output[0] if output[1] is None else output[0] + output[1]), None
    layer = layer_on(host, SLOT)
    layer.was_called.set(True)
    inputs = args[0] if args else next(iter(kwargs.values()))
    if (rows := layer.row_names.get()) is not None:
        return _scaled_by_row(inputs, output, reused((layer, rows), _stacked_values, layer.parts_of(rows), output))
    for part in layer.active_parts():
        values = reused((part, output.dtype), _values, part, output)  # autocast can change the dtype between passes
        output = scaled(inputs, output, *values)
    return output


def _values(part: Part, output: Tensor) -> list[Tensor]:
    """The scale, and the low-rank term's two matrices if there is one, as `scaled` takes them."""
    scale, *low_rank = part()
    if low_rank:
        down, up = low_rank
        if output.dtype == torch.float16:  # x @ down is as large as the norm of x. This gives it LoRA's headroom.
            shift = 2.0 ** ((3 * down.shape[1]).bit_length() // 2 + 1)
            down, up = down / shift, up * shift
        low_rank = [down, up.T]
    return [value.to(output.device, output.dtype) for value in (scale, *low_rank)]


def _stacked_values(parts: list[Part | None], output: Tensor) -> list[Tensor]:
    """One entry for each row. Zeros stand in for a row without a part, and fill a lower rank up."""
    own = {part: _values(part, output) for part in dict.fromkeys(parts) if part is not None}
    stacked = []
    for index in range(max(map(len, own.values()), default=0)):
        tensors = {part: values[index] for part, values in own.items() if index < len(values)}
        stack = output.new_zeros(len(parts), *max(each.shape for each in tensors.values()))
        for row, part in enumerate(parts):
            if part in tensors:
                stack[row][tuple(map(slice, tensors[part].shape))] = tensors[part]
        stacked.append(stack)
    return stacked


def _scaled_by_row(inputs: Tensor, output: Tensor, stacked: list[Tensor]) -> Tensor:
    if not stacked:
        return output
    scale, *low_rank = stacked
    rows = len(scale)  # each with its beams and tokens, which lie together
    by_row = inputs.reshape(rows, -1, inputs.shape[-1]), output.reshape(rows, -1, *scale.shape[1:])
    return scaled(*by_row, scale[:, None], *low_rank).view(output.shape)


def has_scales(parts: Iterable[PartPlan]) -> bool:
    return any(isinstance(part, ScalePlan) for part in parts)
