"""The keys and values that a layer makes of its prompts, and their reuse within one generation."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from trl_gqa_adapter.attention.maths import add_prompt_attention, fold_prompt
from trl_gqa_adapter.attention.second_call import release_after_backward
from trl_gqa_adapter.compat import is_compiling, parameter_names


class Prompts(Protocol):
    """What the seams need of the module that hangs on an attention layer as `adaption`."""

    def active_parts(self) -> Sequence[Callable[[], Sequence[Tensor]]]:
        """Each returns its prompt and its gate."""


def prompts_of(attention: Any) -> Prompts:
    prompts: Prompts = attention.adaption
    return prompts


class PromptStates:
    """Keys and values of (key/value heads, prompt tokens, head width), and the gate."""

    def __init__(self, keys: Tensor, values: Tensor, gate: Tensor) -> None:
        self.keys, self.values, self.gate = keys, values, gate
        self.is_folded = False  # the scale is known only once the layer attends

    def add_to(self, output: Tensor, query: Tensor, scale: float | None, softcap: float | None) -> Tensor:
        if not self.is_folded:
            scale = query.shape[-1] ** -0.5 if scale is None else scale
            self.keys, self.values = fold_prompt(self.keys, self.values, self.gate, query, scale)
            self.is_folded = True
        return add_prompt_attention(output, query, self.keys, self.values, softcap)


KeyReader = Callable[[Any, Tensor, dict[str, Any]], tuple[Tensor, Tensor]]

# Its `states` last for one `generate` call. Any longer, and an optimizer step, a load or an edit would outdate them.
_generation = threading.local()


@contextmanager
def reusing_prompt_states() -> Iterator[None]:
    outer = getattr(_generation, "states", None)
    _generation.states = {}
    try:
        yield
    finally:
        _generation.states = outer


def active_prompt_states(attention: nn.Module, inputs: dict[str, Any], read_keys: KeyReader) -> list[PromptStates]:
    cache = None if torch.is_grad_enabled() else getattr(_generation, "states", None)
    found = []
    for module in prompts_of(attention).active_parts():
        states = None if cache is None else cache.get(module)
        if states is None:
            hidden = inputs["hidden_states"]
            prompt, gate = module()
            keys, values = read_keys(attention, prompt.to(hidden.device, hidden.dtype), inputs)
            release_after_backward(attention, keys, values)
            states = PromptStates(keys, values, gate.to(keys.device))
            if cache is not None and not is_compiling():  # a CUDA graph overwrites its outputs when it next runs
                cache[module] = states
        found.append(states)
    return found


def project_keys(attention: Any, prompt: Tensor, inputs: dict[str, Any]) -> tuple[Tensor, Tensor]:
    shape = (1, prompt.shape[1], -1, attention.head_dim)
    keys, values = attention.k_proj(prompt).view(shape), attention.v_proj(prompt).view(shape)
    if hasattr(attention, "k_norm"):
        keys = attention.k_norm(keys)
    return keys[0].transpose(0, 1), values[0].transpose(0, 1)


def input_names(attention: nn.Module) -> tuple[str, ...]:
    """The layer's parameters. Its input comes first even where a wrapper hides the signature."""
    return "hidden_states", *parameter_names(type(attention).forward)[2:]
