"""One adapter's prompt and gate in one layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

KINDS = ("adaption_prompt", "adaption_gate")


class GatedPrompt(nn.Module):
    """Holds the prompt and the gate divided by their scales, which are powers of two.

    It is a module with a `forward` because offloading and ZeRO-3 fetch a module's parameters only when it is called.
    """

    adaption_prompt: nn.Parameter
    adaption_gate: nn.Parameter
    scales: Tensor

    def __init__(self, prompt: Tensor, gate: Tensor, prompt_scale: float, gate_scale: float) -> None:
        super().__init__()
        # Set directly: under low_cpu_mem_usage, register_parameter would send these few values to the meta device.
        self._parameters["adaption_prompt"] = nn.Parameter(prompt / prompt_scale)
        self._parameters["adaption_gate"] = nn.Parameter(gate / gate_scale)
        # A buffer, so that ranks which load no base weights get the first rank's scales along with those weights.
        self.register_buffer("scales", prompt.new_tensor([prompt_scale, gate_scale]))
        self.wants_full_precision = True
        self._before_cast: dict[str, Tensor] = {}
        self._remember_full_precision()

    def forward(self) -> tuple[Tensor, Tensor]:
        prompt_scale, gate_scale = self.scales.clone()  # DDP rewrites buffers in place, between two forward passes too
        return self.adaption_prompt * prompt_scale, self.adaption_gate * gate_scale

    def scale(self, kind: str) -> float:
        return float(self.scales[KINDS.index(kind)])

    def lower_precision(self, dtype: torch.dtype) -> None:
        self.wants_full_precision = False
        self.to(dtype)

    def restore_full_precision(self) -> None:
        """Undo a cast to 16 bits, the rounding included if the values have not changed since."""
        for kind, parameter in self.named_parameters():
            if self.wants_full_precision and parameter.element_size() < 4 and not parameter.is_meta:
                exact = self._before_cast[kind].to(parameter.device)
                unchanged = torch.equal(exact.to(parameter.dtype), parameter)
                parameter.data = exact if unchanged else parameter.data.float()
                parameter.grad = None
        self._remember_full_precision()

    def _remember_full_precision(self) -> None:
        # These share the parameters' storage, so they follow training at no cost and outlive `p.data = p.data.to(...)`.
        for kind, parameter in self.named_parameters():
            if parameter.element_size() >= 4 and not parameter.is_meta:
                self._before_cast[kind] = parameter.data

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> "GatedPrompt":
        self._remember_full_precision()
        super()._apply(fn, *args, **kwargs)
        self._remember_full_precision()
        return self
