"""The part that V2 adds to each projection and norm: y * (1 + scale) + up @ down @ x. It folds into their weights."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, cast

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from trl_gqa_adapter.errors import AdapterError, installed_version
from trl_gqa_adapter.models.base_weights import weight_unit
from trl_gqa_adapter.models.norms import measured_offset
from trl_gqa_adapter.models.sites import Site
from trl_gqa_adapter.tuner.layer import AdaptionLayer
from trl_gqa_adapter.tuner.part import Part, PartPlan

SCALE, DOWN, UP = "adaption_scale", "adaption_down", "adaption_up"


class OutputScale(Part):
    def forward(self, inputs: Tensor, output: Tensor) -> Tensor:
        scale, *low_rank = (value.to(output.device, output.dtype) for value in self.true_values())
        output = torch.addcmul(output, output, scale)  # 1 + scale would round a small scale away in 16 bits
        if not low_rank:
            return output
        down, up = low_rank
        hidden = nn.functional.linear(inputs.to(output.device, output.dtype), down)
        return torch.addcmul(output, hidden, up[:, 0]) if len(down) == 1 else output + hidden @ up.T


@dataclass(frozen=True)
class ScaleSteps:
    """How far a step moves each tensor, as `LlamaAdapterV2Config` describes."""

    scale_step: float
    down_step: float
    up_step: float


@dataclass
class ScalePlan(PartPlan):
    site: Site
    rank: int
    steps: ScaleSteps

    def shapes(self) -> dict[str, tuple[int, ...]]:
        outputs, inputs = self.site.output_shape, self.site.input_width
        low_rank = {DOWN: (self.rank, inputs), UP: (*outputs, self.rank)} if inputs and self.rank else {}
        return {SCALE: outputs, **low_rank}

    def build(self, will_be_overwritten: bool) -> OutputScale:
        values = self.zeros()
        if DOWN not in values:
            return OutputScale(values, {SCALE: self.steps.scale_step})
        unit = self.earlier_unit() or weight_unit(self.host, self.decoder.config)
        steps = {SCALE: self.steps.scale_step, DOWN: self.steps.down_step, UP: self.steps.up_step}
        return OutputScale({**values, DOWN: torch.randn_like(values[DOWN])}, steps, {UP: unit})

    def attach(self, handles: list[RemovableHandle]) -> None:
        # First, so that anyone else's hook sees the output that the model goes on with.
        handles.append(self.host.register_forward_hook(apply_scales, with_kwargs=True, prepend=True))

    @torch.no_grad()
    def prepare_fold(self, part: Part) -> Callable[[], None]:
        host: Any = self.host
        is_projection = self.site.input_width is not None
        is_plain = type(getattr(host, "weight", None)) is nn.Parameter and host.weight.is_floating_point()
        if not is_plain or (is_projection and type(host).forward is not nn.Linear.forward):
            raise AdapterError(
                f"Cannot merge into {self.path}, a {type(host).__name__} that is quantized or sharded. Load the "
                "base whole and in full precision, load the adapter onto it, and merge that."
            )
        if host.weight.is_meta or host.weight.numel() == 0:
            raise AdapterError(
                f"Cannot merge into {self.path}, which is offloaded or partitioned. Load the base whole."
            )
        scale, *low_rank = (value.to(host.weight.device, torch.float32) for value in part.true_values())
        offset = 0.0 if is_projection else measured_offset(host)
        if offset is None:
            raise AdapterError(f"Cannot merge into {self.path}: {type(host).__name__} does not multiply by its weight.")

        @torch.no_grad()
        def fold() -> None:
            weight = host.weight.to(torch.promote_types(host.weight.dtype, torch.float32))
            weight = weight + (weight + offset) * (scale[:, None] if is_projection else scale)
            host.weight.copy_(weight + low_rank[1] @ low_rank[0] if low_rank else weight)
            if isinstance(getattr(host, "bias", None), Tensor):
                host.bias.copy_(host.bias * (1 + scale))

        return fold


def apply_scales(host: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor) -> Tensor:
    for part in cast(AdaptionLayer, host.adaption).active_parts():
        output = part(args[0] if args else next(iter(kwargs.values())), output)
    return output


def has_scales(parts: Iterable[PartPlan]) -> bool:
    return any(isinstance(part, ScalePlan) for part in parts)


def check_can_share_projections(parts: Iterable[PartPlan], meets_other_layers: bool) -> None:
    if meets_other_layers and has_scales(parts) and not hasattr(BaseTunerLayer, "get_base_layer"):
        raise AdapterError(
            f"On peft {installed_version('peft')}, LoRA replaces a projection instead of wrapping it, so it cannot "
            "share a model with a LlamaAdapterV2Config. Upgrade to peft 0.7 or later."
        )
