"""Adds the prompt's term in Llama-like layers that have no dispatch, as all are before transformers 4.48.

The query is taken as it leaves the layer's own rotation, and the term is added to the input of o_proj.
"""

import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from trl_gqa_adapter.adapter.bypass import bypassed, check_reached_once
from trl_gqa_adapter.adapter.prompt_states import PromptStates, active_prompt_states, named_inputs, project_keys

_thread = threading.local()  # its `call` is the layer call in progress


class LayerCall:
    def __init__(self, attention: Any, prompts: list[PromptStates]) -> None:
        self.attention, self.prompts = attention, prompts
        self.queries: list[Tensor] = []
        self.times = 0


class AddTerm:
    """The hook before o_proj."""

    def __init__(self, attention: Any) -> None:
        self.attention = attention

    def __call__(self, projection: nn.Module, args: tuple[Any, ...]) -> Any:
        call = getattr(_thread, "call", None)
        if call is None and self.attention.adaption.active_prompts():
            raise bypassed(self.attention, "ran without its hooks")
        if call is None or projection is not call.attention.o_proj:  # LoRA has since wrapped this projection
            return None
        check_reached_once(call.attention, len(call.queries))
        call.times += 1
        output = args[0]
        for prompt in call.prompts:
            output = prompt.add_to(output, call.queries[0], None, None)
        return output, *args[1:]


def record_query(rotate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    rotated = rotate(*args, **kwargs)
    call = getattr(_thread, "call", None)
    if call is not None:
        call.queries.append(rotated[0])
    return rotated


def before_layer(attention: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    _hook_output_projection(attention)
    prompts = active_prompt_states(attention, named_inputs(attention, args, kwargs), project_keys)
    _thread.call = LayerCall(attention, prompts) if prompts else None


def after_layer(attention: Any, args: tuple[Any, ...], output: Any) -> None:
    call, _thread.call = getattr(_thread, "call", None), None
    if call is not None and output is not None:  # without an output, the layer's own error is on its way
        check_reached_once(attention, call.times)


def _hook_output_projection(attention: Any) -> None:
    if not any(isinstance(hook, AddTerm) for hook in attention.o_proj._forward_pre_hooks.values()):
        attention.o_proj.register_forward_pre_hook(AddTerm(attention))


def attach(attention: Any) -> None:
    _hook_output_projection(attention)
    attention.register_forward_pre_hook(before_layer, with_kwargs=True)
    attention.register_forward_hook(after_layer, always_call=True)
