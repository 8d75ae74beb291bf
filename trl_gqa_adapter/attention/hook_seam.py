"""Adds the prompt's term in Llama-like layers that have no dispatch, as all are before transformers 4.48.

The query is taken as it leaves the layer's own rotation, and the term is added to the input of o_proj.
"""

import threading
from collections.abc import Sequence
from functools import wraps
from types import ModuleType
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from trl_gqa_adapter.attention.bypass import bypassed, check_reached_once
from trl_gqa_adapter.attention.prompt_states import (
    Term,
    input_names,
    project_keys,
    prompts_of,
)
from trl_gqa_adapter.compat import Args, Kwargs, named_arguments


class CallInProgress(threading.local):
    """This thread's call of an adapted layer. `attention` is None between two."""

    def __init__(self) -> None:
        self.begin(None, [])

    def begin(self, attention: nn.Module | None, prompts: Sequence[Term]) -> None:
        self.attention, self.prompts = attention, prompts
        self.queries: list[Tensor] = []
        self.times = 0


_call = CallInProgress()  # these layers pass no arguments on to the rotation, which is a function of their module


class AddTerm:
    """The hook before o_proj."""

    def __init__(self, attention: nn.Module) -> None:
        self.layer_class, self.prompts = type(attention).__name__, prompts_of(attention)

    def __call__(self, projection: nn.Module, args: Args) -> Any:
        if _call.attention is None and self.prompts.is_active():
            raise bypassed(self.layer_class, "ran without its hooks")
        if _call.attention is None or projection is not _call.attention.o_proj:  # LoRA has since wrapped it
            return None
        check_reached_once(_call.attention, len(_call.queries))
        _call.times += 1
        output = args[0]
        for prompt in _call.prompts:
            output = prompt.add_to(output, _call.queries[0], None, None)
        return output, *args[1:]


class RotationWrap:
    """The edit that records the query. Liger overwrites the rotation when training starts, so it can be made again."""

    def __init__(self, modeling: ModuleType) -> None:
        self.modeling: Any = modeling

    def apply(self) -> None:
        rotate = self.original = self.modeling.apply_rotary_pos_emb

        @wraps(rotate)
        def recording(*args: Any, **kwargs: Any) -> Any:
            earlier = _call.queries  # `rotate` may be another library's wrapper around this one's forerunner
            rotated = rotate(*args, **kwargs)
            if _call.attention is not None:
                _call.queries = [*earlier, rotated[0]]
            return rotated

        self.wrapped = self.modeling.apply_rotary_pos_emb = recording
        _rotation_wraps[self.modeling.__name__] = self

    def is_in_place(self) -> bool:
        return self.modeling.apply_rotary_pos_emb is self.wrapped

    def undo(self) -> None:
        del _rotation_wraps[self.modeling.__name__]
        if self.is_in_place():
            self.modeling.apply_rotary_pos_emb = self.original


_rotation_wraps: dict[str, RotationWrap] = {}  # by modeling module, which every model of its type shares


class BeforeLayer:
    def __init__(self, attention: nn.Module, handles: list[RemovableHandle]) -> None:
        self.input_names, self.handles = input_names(attention), handles
        self.hook_output_projection(attention)

    def __call__(self, attention: nn.Module, args: Args, kwargs: Kwargs) -> None:
        self.hook_output_projection(attention)  # another adapter may have replaced it
        for wrap in _rotation_wraps.values():
            if not wrap.is_in_place():
                wrap.apply()
        prompts = prompts_of(attention).terms(attention, named_arguments(self.input_names, args, kwargs), project_keys)
        _call.begin(attention if prompts else None, prompts)

    def hook_output_projection(self, attention: Any) -> None:
        if not any(isinstance(hook, AddTerm) for hook in attention.o_proj._forward_pre_hooks.values()):
            self.handles.append(attention.o_proj.register_forward_pre_hook(AddTerm(attention)))


def after_layer(attention: nn.Module, args: Args, output: object) -> None:
    had_prompts, times = _call.attention is not None, _call.times
    _call.begin(None, [])
    if had_prompts and output is not None:  # without an output, the layer's own error is on its way
        check_reached_once(attention, times)


def attach(attention: nn.Module, handles: list[RemovableHandle]) -> None:
    handles.append(attention.register_forward_pre_hook(BeforeLayer(attention, handles), with_kwargs=True))
    handles.append(attention.register_forward_hook(after_layer, always_call=True))
