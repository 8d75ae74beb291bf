"""The part that makes LLaMA-Adapter: a prompt and its gate in one attention layer."""

from dataclasses import dataclass

import torch
from torch.utils.hooks import RemovableHandle

from trl_gqa_adapter.attention import dispatch_seam, hook_seam
from trl_gqa_adapter.models.base_weights import input_unit
from trl_gqa_adapter.tuner.part import Part, PartPlan
from trl_gqa_adapter.tuner.prompt_start import with_strong_keys

PROMPT, GATE = "adaption_prompt", "adaption_gate"


class GatedPrompt(Part):
    unit: float | None = None  # the size of the layer's input that its scales were set from, if they were


@dataclass(frozen=True)
class PromptSteps:
    """How a prompt starts and moves, as `LlamaAdapterConfig` describes."""

    prompt_std: float
    prompt_scale: float
    gate_scale: float


@dataclass
class PromptPlan(PartPlan):
    length: int
    has_gate_per_head: bool = False
    steps: PromptSteps | None = None  # without them, the prompt starts and moves as stock PEFT's

    def shapes(self) -> dict[str, tuple[int, ...]]:
        text = self.decoder.config
        heads = getattr(self.host, "num_heads", None) or text.num_attention_heads
        return {PROMPT: (1, self.length, text.hidden_size), GATE: (heads if self.has_gate_per_head else 1,)}

    def build(self, will_be_overwritten: bool) -> GatedPrompt:
        values = self.zeros()
        draw = torch.randn_like(values[PROMPT])
        if self.steps is None:
            return GatedPrompt({**values, PROMPT: draw}, {PROMPT: 1.0, GATE: 1.0})
        unit = self._unit()
        start = (draw if will_be_overwritten else with_strong_keys(draw, self.host)) * (unit * self.steps.prompt_std)
        scales = {PROMPT: unit * self.steps.prompt_scale, GATE: self.steps.gate_scale}
        part = GatedPrompt({**values, PROMPT: start}, scales)
        part.unit = unit
        return part

    def _unit(self) -> float:
        """One for all of a layer's prompts, even if its norm has trained since: TRL copies raw values between them."""
        earlier = (part.unit for part in self.host.modules() if isinstance(part, GatedPrompt) and part.unit)
        return next(earlier, None) or input_unit(self.decoder.layers[self.index], self.decoder.config.hidden_size)

    def attach(self, handles: list[RemovableHandle]) -> None:
        if self.decoder.has_dispatch:
            dispatch_seam.attach(self.host, self.decoder.key_source, handles)
        else:
            hook_seam.attach(self.host, handles)
