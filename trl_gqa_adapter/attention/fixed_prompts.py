"""The prompts of an exported model: keys and values that were worked out once, and are now a piece of the base."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import nn

from trl_gqa_adapter.attention import reuse, seams
from trl_gqa_adapter.attention.attendance import Attendance
from trl_gqa_adapter.attention.prompt_states import KeyReader, PromptStates, Term
from trl_gqa_adapter.compat import Kwargs
from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.models.base_weights import execution_device
from trl_gqa_adapter.models.decoder import Decoder
from trl_gqa_adapter.per_thread import PerThread


class FixedPrompt(nn.Module):
    def __init__(self, states: PromptStates) -> None:
        super().__init__()
        for name in ("keys", "values", "gate"):
            self.register_buffer(name, getattr(states, name), persistent=False)

    def forward(self, device: torch.device) -> PromptStates:
        return PromptStates(*(tensor.to(device) for tensor in self.buffers()))


class FixedPrompts(nn.ModuleList):
    def __init__(self, prompts: Iterable[FixedPrompt]) -> None:
        super().__init__(prompts)
        self.was_called: PerThread[bool] = PerThread()

    def is_active(self) -> bool:
        return True

    def terms(self, attention: nn.Module, inputs: Kwargs, read_keys: KeyReader) -> Sequence[Term]:
        self.was_called.set(True)
        return [reuse.reused(prompt, prompt, inputs["hidden_states"].device) for prompt in self]


def attach(model: nn.Module, decoder: Decoder, prompts: Mapping[int, list[PromptStates]]) -> None:
    if unknown := prompts.keys() - decoder.attentions.keys():
        raise AdapterError(f"This export has a prompt for layer {min(unknown)}, which the loaded model lacks.")
    attendance = Attendance(decoder)
    for index, of_layer in prompts.items():
        attention = decoder.attentions[index]
        fixed = attention.adaption = FixedPrompts(map(FixedPrompt, of_layer)).to(execution_device(attention))
        seams.attach(decoder, attention, [])
        attendance.expect(fixed, attention, index, decoder.attention_name)
    attendance.attach(model)
