"""Adds the prompt's term where a layer calls its attention function: transformers 4.48 and later.

A hook hands each layer call a `LayerCall` as a keyword argument. The layer passes its keyword arguments on to the
attention function, where `attend` takes it out again. No state is shared, so threads and torch.compile need no care.
"""

from collections.abc import Callable, Iterator, MutableMapping, Sequence
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from trl_gqa_adapter.attention.bypass import bypassed, check_reached_once
from trl_gqa_adapter.attention.prompt_states import (
    KeyReader,
    Term,
    input_names,
    prompts_of,
)
from trl_gqa_adapter.attention.second_call import without_saved_tensor_hooks
from trl_gqa_adapter.compat import Args, Kwargs, named_arguments

CALL = "adaption_call"


def applied_softcap(attention: Any, options: Kwargs) -> float | None:
    """SDPA leaves the layer's other scores uncapped, so the prompt's are too."""
    softcap: float | None = options.get("softcap")
    return None if softcap is None or attention.config._attn_implementation == "sdpa" else softcap


class LayerCall:
    def __init__(self, prompts: Sequence[Term]) -> None:
        self.prompts = prompts
        self.times = 0

    def attend(self, function: Callable[..., Any], attention: Any, query: Tensor, *args: Any, **kwargs: Any) -> Any:
        output, *rest = function(attention, query, *args, **kwargs)
        for prompt in self.prompts:
            output = prompt.add_to(output, query, kwargs.get("scaling"), applied_softcap(attention, kwargs))
        return output, *rest


class Probe(LayerCall):
    """Takes the keys and values that reach the attention function, and skips the function."""

    def attend(self, function: Callable[..., Any], attention: Any, query: Tensor, *args: Any, **kwargs: Any) -> Any:
        self.keys, self.values = args[:2]
        batch, heads, tokens, _ = query.shape
        return self.values.new_zeros(batch, tokens, heads, self.values.shape[-1]), None


def attend(function: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Stands in for every attention function of a patched modeling module."""
    call = kwargs.pop(CALL, None)
    if call is not None:
        call.times += 1
        return call.attend(function, module, *args, **kwargs)
    if "adaption" in module._modules and prompts_of(module).is_active():
        raise bypassed(type(module).__name__, "ran without its hooks or dropped its keyword arguments")
    return function(module, *args, **kwargs)


def routed_eager(eager: Callable[..., Any]) -> Callable[..., Any]:
    """Remote code imports this function from a module that may be patched already, and it must be routed once."""
    if hasattr(eager, "is_routed"):
        return eager

    @wraps(eager)
    def routed(*args: Any, **kwargs: Any) -> Any:
        return attend(eager, *args, **kwargs)

    vars(routed)["is_routed"] = True
    return routed


class RoutedFunctions(MutableMapping[str, Any]):
    """Stands in for a modeling module's ALL_ATTENTION_FUNCTIONS, and routes what is looked up through `attend`."""

    def __init__(self, functions: Any) -> None:
        self.functions: Any = functions.functions if isinstance(functions, RoutedFunctions) else functions

    def get_interface(self, name: str, default: Any) -> Any:
        function = self.functions.get_interface(name, default)
        return function if function is default else partial(attend, function)  # the default is routed already

    def __getitem__(self, name: str) -> Any:
        return partial(attend, self.functions[name])

    def __setitem__(self, name: str, function: Any) -> None:
        is_routed = isinstance(function, partial) and function.func is attend
        self.functions[name] = function.args[0] if is_routed else function

    def __delitem__(self, name: str) -> None:
        del self.functions[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.functions)

    def __len__(self) -> int:
        return len(self.functions)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "functions"), name)


def probe_keys(attention: Any, prompt: Tensor, inputs: Kwargs) -> tuple[Tensor, Tensor]:
    """Run the layer on the prompt, so that key norms and fused projections need no code of ours."""
    length = prompt.shape[1]
    probe = Probe([])
    arguments: dict[str, Any] = {"hidden_states": prompt, "attention_mask": None, CALL: probe}
    if "position_embeddings" in inputs:
        arguments["position_embeddings"] = _no_rotation(inputs["position_embeddings"], length)
    for name, shape in (("position_ids", (1, length)), ("cache_position", (length,))):
        if name in inputs:
            arguments[name] = torch.zeros(shape, dtype=torch.long, device=prompt.device)
    with without_saved_tensor_hooks():
        attention.forward(**arguments)
    check_reached_once(attention, probe.times)
    return probe.keys, probe.values


def _no_rotation(rotation: Any, length: int) -> Any:
    """The identity, in the form that the layer takes: cosines and sines, or one complex tensor."""
    if rotation is None:
        return None
    like = rotation if isinstance(rotation, Tensor) else rotation[0]
    ones = like.new_ones(*like.shape[:-3], 1, length, like.shape[-1])
    return ones if isinstance(rotation, Tensor) else (ones, torch.zeros_like(ones))


class BeforeLayer:
    def __init__(self, attention: nn.Module, read_keys: KeyReader) -> None:
        self.input_names, self.read_keys = input_names(attention), read_keys

    def __call__(self, attention: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        inputs = named_arguments(self.input_names, args, kwargs) if args else kwargs
        prompts = prompts_of(attention).terms(attention, inputs, self.read_keys)
        return (args, {**kwargs, CALL: LayerCall(prompts)}) if prompts else None


def after_layer(attention: nn.Module, args: Args, kwargs: Kwargs, output: object) -> None:
    if CALL in kwargs:
        check_reached_once(attention, kwargs[CALL].times)


def attach(attention: nn.Module, read_keys: KeyReader, handles: list[RemovableHandle]) -> None:
    handles.append(attention.register_forward_pre_hook(BeforeLayer(attention, read_keys), with_kwargs=True))
    handles.append(attention.register_forward_hook(after_layer, with_kwargs=True))
