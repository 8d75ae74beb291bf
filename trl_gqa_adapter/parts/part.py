"""What every kind of adapter part has in common. A new kind is one file with a `Part` and a `PartPlan`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from trl_gqa_adapter.models.base_weights import compute_dtype, execution_device
from trl_gqa_adapter.models.decoder import SLOT, Decoder
from trl_gqa_adapter.models.shards import is_dtensor, replicated_beside, times, whole

STEP_SIZES = "scales"  # the buffer's name in checkpoints of a whole model's state


class Part(nn.Module):
    """One adapter's tensors on one host. Each is held divided by its step size, which is a power of two.

    An optimizer's step then moves the true value that many times as far. Read the true values by calling the part:
    offloading, FSDP1 and ZeRO-3 fetch a module's parameters only then.
    """

    strength = 1.0  # PEFT's rescale_adapter_scale changes it for a while
    linear_in: ClassVar[tuple[str, ...]]  # the tensors that the part's effect is proportional to

    def __init__(
        self, values: Mapping[str, Tensor], steps: Mapping[str, float], units: Mapping[str, float] | None = None
    ) -> None:
        """A tensor's step size is the config's, in `steps`, times a unit if one was measured on the base."""
        super().__init__()
        self.tensor_names = tuple(values)
        self._steps_in_units = {name: steps[name] for name in units or ()}
        sizes = {name: steps[name] * (units or {}).get(name, 1.0) for name in values}
        for name, value in values.items():
            # Set directly: under init_empty_weights, register_parameter would send these few values to the meta device.
            self._parameters[name] = nn.Parameter(value / sizes[name], requires_grad=False)
        # A buffer, so that ranks which load no base weights get the first rank's sizes along with those weights.
        self.register_buffer(STEP_SIZES, next(iter(values.values())).new_tensor(list(sizes.values())))
        self.wants_full_precision = True
        self._before_cast: dict[str, Tensor] = {}
        self._remember_full_precision()

    @property
    def step_sizes(self) -> Tensor:
        return cast(Tensor, self._buffers[STEP_SIZES])

    def forward(self) -> list[Tensor]:
        """The true values, in the order of `tensor_names`."""
        sizes = self.step_sizes.clone().unbind()  # DDP rewrites buffers in place, between two forward passes too
        values = {name: getattr(self, name) * sizes[index] for index, name in enumerate(self.tensor_names)}
        if self.strength != 1:
            values |= {name: values[name] * self.strength for name in self.linear_in if name in values}
        return list(values.values())

    def step_size(self, name: str) -> float:
        return float(self.step_sizes[self.tensor_names.index(name)])

    def unit(self) -> float | None:
        return next((self.step_size(name) / step for name, step in self._steps_in_units.items()), None)

    @torch.no_grad()
    def multiply_step_size(self, name: str, factor: float) -> None:
        """The tensor keeps its true value."""
        self.step_sizes[self.tensor_names.index(name)] *= factor
        if name in self._steps_in_units:
            self._steps_in_units[name] *= factor
        if (held := self._parameters.get(name)) is not None:  # FSDP1 can have taken it away
            held.div_(factor)

    def in_steps(self, name: str, value: Tensor) -> Tensor:
        """What to hold for this true value."""
        return times(value, 1 / self.step_size(name))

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

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # accelerate sends the first rank's state dict to the others, and up to 1.12 takes each entry for a DTensor.
        destination[prefix + STEP_SIZES] = replicated_beside(self.parameters(), destination[prefix + STEP_SIZES])

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        if is_dtensor(sizes := state_dict.get(prefix + STEP_SIZES)):
            state_dict[prefix + STEP_SIZES] = whole(sizes)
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

    @property
    def slot(self) -> str:
        """The name of the host's child that holds this kind of part. Kinds that can share a host need their own."""
        return f"{SLOT}_{type(self).__name__.lower()}"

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
        """All adapters on a module use the same step unit, because TRL copies raw values between them."""
        layer = self.host._modules.get(self.slot)
        parts = () if layer is None else layer.modules()
        return next((unit for part in parts if isinstance(part, Part) and (unit := part.unit())), None)

    def zeros(self) -> dict[str, Tensor]:
        dtype = torch.promote_types(compute_dtype(self.decoder.owner), torch.float32)
        device = execution_device(self.host)
        return {name: torch.zeros(shape, dtype=dtype, device=device) for name, shape in self.shapes().items()}


def normal_draw(like: Tensor) -> Tensor:
    """Drawn on the CPU, as LoRA's is, so that a seed gives one adapter wherever the base lies."""
    return torch.randn(like.shape, dtype=like.dtype, device="cpu").to(like.device)
