"""The part that makes LLaMA-Adapter: a prompt and its gate in one attention layer."""

from dataclasses import dataclass, field
from typing import NoReturn

from torch.utils.hooks import RemovableHandle

from trl_gqa_adapter.attention import seams
from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.models.base_weights import input_unit
from trl_gqa_adapter.models.decoder import SLOT
from trl_gqa_adapter.parts.part import Part, PartPlan, normal_draw
from trl_gqa_adapter.parts.prompt_start import with_strong_keys

PROMPT, GATE = "adaption_prompt", "adaption_gate"
CANNOT_MERGE = (
    "An adaption prompt cannot be merged into the base weights: it is a second softmax over keys of its own, which no "
    "change to a projection reproduces. To serve it, use trl_gqa_adapter.export(). A LlamaAdapterV2Config with "
    "adapter_layers=0 has no prompts, and merges."
)


class GatedPrompt(Part):
    linear_in = (GATE,)


@dataclass
class PromptPlan(PartPlan):
    length: int
    has_gate_per_head: bool = False
    std: float | None = None  # as `LlamaAdapterConfig.prompt_std`. Without one, the prompt starts as stock PEFT's.
    steps: dict[str, float] = field(default_factory=lambda: {PROMPT: 1.0, GATE: 1.0})

    @property
    def slot(self) -> str:
        return SLOT

    def shapes(self) -> dict[str, tuple[int, ...]]:
        text = self.decoder.config
        heads = getattr(self.host, "num_heads", None) or text.num_attention_heads
        return {PROMPT: (1, self.length, text.hidden_size), GATE: (heads if self.has_gate_per_head else 1,)}

    def build(self, will_be_overwritten: bool) -> GatedPrompt:
        values = self.zeros()
        draw = normal_draw(values[PROMPT])
        if self.std is None:
            return GatedPrompt({**values, PROMPT: draw}, self.steps)
        unit = self.earlier_unit() or input_unit(self.decoder.layers[self.index])
        start = (draw if will_be_overwritten else with_strong_keys(draw, self.host)) * (unit * self.std)
        return GatedPrompt({**values, PROMPT: start}, self.steps, {PROMPT: unit})

    def prepare_fold(self, part: Part) -> NoReturn:
        raise AdapterError(CANNOT_MERGE)

    def attach(self, handles: list[RemovableHandle]) -> None:
        seams.attach(self.decoder, self.host, handles)
