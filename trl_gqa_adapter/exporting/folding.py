"""A model's tensors with its running adapters folded in, a few modules at a time. The model is never written to."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from trl_gqa_adapter.attention import seams
from trl_gqa_adapter.attention.prompt_states import PromptStates, input_names, prompts_of
from trl_gqa_adapter.compat import named_arguments, uncompiled
from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.models.base_weights import execution_device
from trl_gqa_adapter.models.decoder import Decoder, base_of, in_eval_mode, unwrapped
from trl_gqa_adapter.tuner import extra_modules
from trl_gqa_adapter.tuner.layer import AdaptionLayer
from trl_gqa_adapter.tuner.scale import OutputScale, prepare_fold


class Folding:
    def __init__(self, model: nn.Module) -> None:
        self.model, self.stand_ins = model, extra_modules.running_modules(extra_modules.wrappers_in(model))

    def pieces(self) -> Iterator[dict[str, Tensor]]:
        """All that is outside the layers, and then each layer. Keys are those of the bare model."""
        layers: list[tuple[str, nn.Module]] = []
        yield dict(self._tensors(self.model, "", layers))
        for prefix, layer in layers:
            yield dict(self._tensors(layer, prefix, None))

    def _tensors(
        self, module: nn.Module, prefix: str, layers: list[tuple[str, nn.Module]] | None
    ) -> Iterator[tuple[str, Tensor]]:
        module = unwrapped(uncompiled(module))
        module = _folded(self.stand_ins.get(module, module), prefix.rstrip("."))
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and name not in module._non_persistent_buffers_set:
                yield prefix + name, tensor.detach()
        for name, child in module._modules.items():
            if child is not None and isinstance(module, nn.ModuleList) and layers is not None:
                layers.append((f"{prefix}{name}.", child))
            elif child is not None and name != "adaption":
                yield from self._tensors(child, f"{prefix}{name}.", layers)


@torch.no_grad()
def _folded(module: Any, path: str) -> Any:
    """The module itself, or a plain copy with the adapters in its weights."""
    if isinstance(module, BaseTunerLayer):
        return _with_other_method(module, path)
    if not (scales := _scales_of(module)):
        return module
    plain = _with_own_weights(module)
    for part in scales:
        prepare_fold(part, plain, path)()
    return plain


def _scales_of(module: nn.Module) -> list[OutputScale]:
    layer = module._modules.get("adaption")
    parts = layer.active_parts() if isinstance(layer, AdaptionLayer) else []
    return [part for part in parts if isinstance(part, OutputScale)]


def _with_other_method(layer: Any, path: str) -> Any:
    """LoRA and its kin wrap the module that V2 scales, so they are merged second, by their own code."""
    if not hasattr(layer, "base_layer"):
        raise AdapterError("Exporting a LoRA needs peft 0.7 or later.")
    inner = _folded(layer.base_layer, path)
    names = [] if layer.disable_adapters else [n for n in layer.active_adapters if n not in layer.merged_adapters]
    if not any(extra_modules.adapter_parameters(layer, name) for name in names):
        return inner
    variants = {**getattr(layer, "use_dora", {}), **getattr(layer, "lora_variant", {})}
    if _scales_of(base_of(layer)) and (
        layer.merged or not isinstance(layer, LoraLayer) or any(map(variants.get, names))
    ):
        raise AdapterError(f"Cannot fold {path}: only a plain, unmerged LoRA folds together with V2's scales.")
    twin = _shallow_copy(layer)
    twin.base_layer = _with_own_weights(inner) if inner is layer.base_layer else inner
    twin.merged_adapters, twin._caches = [], {}
    twin.merge(adapter_names=names)
    return twin.base_layer


def _shallow_copy(module: nn.Module) -> Any:
    twin = copy.copy(module)
    vars(twin).pop("forward", None)  # a replaced one is bound to the original
    twin._parameters, twin._modules = dict(module._parameters), dict(module._modules)
    return twin


def _with_own_weights(module: nn.Module) -> Any:
    twin = _shallow_copy(module)
    for name, parameter in module.named_parameters(recurse=False):
        twin._parameters[name] = nn.Parameter(parameter.detach().clone(), requires_grad=False)
    return twin


@torch.no_grad()
def prompt_states(decoder: Decoder) -> dict[int, list[PromptStates]]:
    """What each layer makes of its running prompts. A pass over one token gives the layers their arguments."""
    found: dict[int, Any] = {}
    indices = {attention: index for index, attention in decoder.attentions.items() if "adaption" in attention._modules}

    def read(attention: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs = named_arguments(input_names(attention), args, kwargs)
        if terms := prompts_of(attention).terms(attention, inputs, seams.key_reader(decoder)):
            found[indices[attention]] = list(terms)

    with in_eval_mode(decoder.owner), ExitStack() as hooks:
        for attention in indices:
            hooks.enter_context(attention.register_forward_pre_hook(read, with_kwargs=True))
        if indices:
            ids = torch.zeros(1, 1, dtype=torch.long, device=execution_device(decoder.owner))
            decoder.owner(input_ids=ids, use_cache=False)
    return found
