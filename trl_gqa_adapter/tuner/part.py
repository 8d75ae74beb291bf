"""What every kind of adapter part has in common. A new kind is one file with a `Part` and a `PartPlan`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from trl_gqa_adapter.models.base_weights import compute_dtype, execution_device
from trl_gqa_adapter.models.decoder import Decoder
from trl_gqa_adapter.models.shards import is_dtensor, replicated_beside, times, whole


class Part(nn.Module):
    """One adapter's tensors at one place in the model, each held divided by its scale, which is a power of two.

    Read them by calling the part: offloading, FSDP1 and ZeRO-3 fetch a module's parameters only then.
    """

    scales: Tensor
    strength = 1.0  # PEFT's rescale_adapter_scale changes it for a while
    linear_in: ClassVar[tuple[str, ...]]  # the tensors that the part's effect is proportional to

    def __init__(
        self, values: Mapping[str, Tensor], steps: Mapping[str, float], units: Mapping[str, float] | None = None
    ) -> None:
        """A tensor's scale is its step size, times its unit if that was measured on the base."""
        super().__init__()
        self.tensor_names = tuple(values)
        self._steps_in_units = {name: steps[name] for name in units or ()}
        scales = {name: steps[name] * (units or {}).get(name, 1.0) for name in values}
        for name, value in values.items():
            # Set directly: under init_empty_weights, register_parameter would send these few values to the meta device.
            self._parameters[name] = nn.Parameter(value / scales[name], requires_grad=False)
        # A buffer, so that ranks which load no base weights get the first rank's scales along with those weights.
        self.register_buffer("scales", next(iter(values.values())).new_tensor([scales[name] for name in values]))
        self.wants_full_precision = True
        self._before_cast: dict[str, Tensor] = {}
        self._remember_full_precision()

    def forward(self) -> list[Tensor]:
        """The true values, in the order of `tensor_names`."""
        scales = self.scales.clone().unbind()  # DDP rewrites buffers in place, between two forward passes too
        values = {name: getattr(self, name) * scales[index] for index, name in enumerate(self.tensor_names)}
        if self.strength != 1:
            values |= {name: values[name] * self.strength for name in self.linear_in if name in values}
        return list(values.values())

    def scale(self, name: str) -> float:
        return float(self.scales[self.tensor_names.index(name)])

    def unit(self) -> float | None:
        return next((self.scale(name) / step for name, step in self._steps_in_units.items()), None)

    @torch.no_grad()
    def rescale(self, name: str, factor: float) -> None:
        """Make a step move this tensor `factor` times as far, and keep its true value."""
        self.scales[self.tensor_names.index(name)] *= factor
        if name in self._steps_in_units:
            self._steps_in_units[name] *= factor
        if (held := self._parameters.get(name)) is not None:  # FSDP1 can have taken it away
            held.div_(factor)

    def unscaled(self, name: str, value: Tensor) -> Tensor:
        """What to hold for this true value."""
        return times(value, 1 / self.scale(name))

    def lower_precision(self, dtype: torch.dtype) -> None:
        self.wants_full_precision = False
        self.to(dtype)

    def restore_full_precision(self) -> None:
        """Undo a cast to 16 bits, the rounding included if the values have not changed since."""
        for name, parameter in self.named_parameters():
            if self.wants_full_precision and parameter.element_size() < 4 and not parameter.is_meta:
                exact = self._before_cast[name].to(parameter.device)
                unchanged = torch.equal(exact.to(parameter.dtype), parameter)
                parameter.data = exact if unchanged else parameter.data.float()
                parameter.grad = None
        self._remember_full_precision()

    def _remember_full_precision(self) -> None:
        # These share the parameters' storage, so they follow training at no cost and outlive `p.data = p.data.to(...)`.
        for name, parameter in self.named_parameters():
            if parameter.element_size() >= 4 and not parameter.is_meta:
                self._before_cast[name] = parameter.data

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # accelerate sends the first rank's state dict to the others, and up to 1.12 takes each entry for a DTensor.
        destination[prefix + "scales"] = replicated_beside(self.parameters(), destination[prefix + "scales"])

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if is_dtensor(scales := state_dict.get(prefix + "scales")):
            state_dict[prefix + "scales"] = whole(scales)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> "Part":
        self._remember_full_precision()
        super()._apply(fn, *args, **kwargs)
        self._remember_full_precision()
        return self


@dataclass
class PartPlan(ABC):
    """A part before it is made: enough to check a file against it while the model is still unchanged."""

    decoder: Decoder
    index: int  # of the decoder layer
    host: nn.Module  # the module that the part hangs on
    path: str  # of the host, within its layer

    @abstractmethod
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """By the name that each tensor is saved under."""

    @abstractmethod
    def build(self, will_be_overwritten: bool) -> Part:
        """A part that leaves the model's output unchanged. One that a file will fill may skip a costly start."""

    @abstractmethod
    def attach(self, handles: list[RemovableHandle]) -> None:
        """Hook the host so that its active parts apply, and add each hook's handle to `handles`."""

    @abstractmethod
    def prepare_fold(self, part: Part) -> Callable[[], None]:
        """The step that writes the part into the weights of `host`. Raises, having changed nothing, if there is none.

        Export calls this on a copy of the plan whose host is a copy too.
        """

    def values_if_absent(self) -> dict[str, Tensor] | None:
        """What to load from a file that an earlier release saved without such parts. None if every file has it."""
        return None

    def earlier_unit(self) -> float | None:
        """A host's parts share one, even if the base has trained since: TRL copies raw values between them."""
        layer = self.host._modules.get("adaption")
        parts = () if layer is None else layer.modules()
        return next((unit for part in parts if isinstance(part, Part) and (unit := part.unit())), None)

    def zeros(self) -> dict[str, Tensor]:
        dtype = torch.promote_types(compute_dtype(self.decoder.owner), torch.float32)
        device = execution_device(self.host)
        return {name: torch.zeros(shape, dtype=dtype, device=device) for name, shape in self.shapes().items()}


def normal_draw(like: Tensor) -> Tensor:
    """Drawn on the CPU, as LoRA's is, so that a seed gives one adapter wherever the base lies."""
    return torch.randn(like.shape, dtype=like.dtype, device="cpu").to(like.device)
