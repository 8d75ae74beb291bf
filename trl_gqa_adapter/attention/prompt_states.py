"""The keys and values that a layer makes of a prompt."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn

from trl_gqa_adapter.attention.attendance import forget_calls_within
from trl_gqa_adapter.attention.maths import add_prompt_attention, fold_prompt
from trl_gqa_adapter.attention.second_call import release_after_backward
from trl_gqa_adapter.compat import Kwargs, parameter_names
from trl_gqa_adapter.models.decoder import SLOT

# Takes a layer, a batch of prompts and the layer's arguments. Returns keys and values of (rows, heads, tokens, width).
KeyReader = Callable[[nn.Module, Tensor, Kwargs], tuple[Tensor, Tensor]]


class Term(Protocol):
    def add_to(self, output: Tensor, query: Tensor, scaling: float | None, softcap: float | None) -> Tensor: ...


class Prompts(Protocol):
    """What the seams need of the module that hangs on an attention layer as `adaption`."""

    def is_active(self) -> bool: ...

    def terms(self, attention: nn.Module, inputs: Kwargs, read_keys: KeyReader) -> Sequence[Term]: ...


def prompts_of(attention: nn.Module) -> Prompts:
    return cast(Prompts, attention._modules[SLOT])


class PromptStates:
    """Keys and values of (key/value heads, prompt tokens, head width), and the gate."""

    def __init__(self, keys: Tensor, values: Tensor, gate: Tensor) -> None:
        self.keys, self.values, self.gate = keys, values, gate
        self._folded: tuple[Tensor, Tensor] | None = None  # the scaling is known only once the layer attends

    def folded(self, query: Tensor, scaling: float | None) -> tuple[Tensor, Tensor]:
        if self._folded is None:
            scaling = query.shape[-1] ** -0.5 if scaling is None else scaling
            self._folded = fold_prompt(self.keys, self.values, self.gate, query.shape[1], query.dtype, scaling)
        return self._folded

    def add_to(self, output: Tensor, query: Tensor, scaling: float | None, softcap: float | None) -> Tensor:
        return add_prompt_attention(output, query, *self.folded(query, scaling), softcap)


class StatesByRow:
    """A prompt for each row of a batch, or None. The rows pass for more heads, so the adapters cost one product."""

    def __init__(self, rows: Sequence[PromptStates | None]) -> None:
        self.rows = rows
        self._stacked: dict[int, list[Tensor]] = {}  # by batch size, which a search can change on its way

    def add_to(self, output: Tensor, query: Tensor, scaling: float | None, softcap: float | None) -> Tensor:
        batch, heads, tokens, width = query.shape
        if batch not in self._stacked:
            folded = [None if states is None else states.folded(query, scaling) for states in self.rows]
            nothing = tuple(map(torch.zeros_like, next(filter(None, folded))))
            beams = [pair or nothing for pair in folded for _ in range(batch // len(folded))]
            self._stacked[batch] = [torch.cat(tensors) for tensors in zip(*beams, strict=True)]
        keys, values = self._stacked[batch]
        tokens_first = output.reshape(batch, tokens, -1).transpose(0, 1)
        added = add_prompt_attention(
            tokens_first, query.reshape(1, batch * heads, tokens, width), keys, values, softcap
        )
        return added.transpose(0, 1).reshape(output.shape).contiguous()


def read_states(
    part: Callable[[], Sequence[Tensor]],
    attention: nn.Module,
    inputs: Kwargs,
    read_keys: KeyReader,
    rows: int = 1,
) -> list[PromptStates]:
    """`part` returns its prompt and its gate. The layer gets a batch with `rows` copies of the prompt."""
    hidden, (prompt, gate) = inputs["hidden_states"], part()
    prompt = prompt.to(hidden.device, hidden.dtype)
    keys, values = read_keys(attention, prompt if rows == 1 else prompt.repeat(rows, 1, 1), inputs)
    release_after_backward(attention, keys, values)
    forget_calls_within(attention)
    gate = gate.to(keys.device)
    if rows == 1:  # a view, whose gradient needs no kernel
        return [PromptStates(keys.squeeze(0), values.squeeze(0), gate)]
    return [PromptStates(*of_row, gate) for of_row in zip(keys, values, strict=True)]


def project_keys(attention: Any, prompt: Tensor, inputs: Kwargs) -> tuple[Tensor, Tensor]:
    shape = (*prompt.shape[:2], -1, attention.head_dim)
    keys, values = attention.k_proj(prompt).view(shape), attention.v_proj(prompt).view(shape)
    if hasattr(attention, "k_norm"):
        keys = attention.k_norm(keys)
    return keys.transpose(1, 2), values.transpose(1, 2)


def input_names(attention: nn.Module) -> tuple[str, ...]:
    """The layer's parameters. Its input comes first even where a wrapper hides the signature."""
    return "hidden_states", *parameter_names(type(attention).forward)[2:]
