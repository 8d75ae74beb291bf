"""The models that `benchmarks.cost` compares."""

import copy
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import peft
import torch
import transformers

import trl_gqa_adapter

METHODS = ("lora", "llama_adapter", "v2", "exported")
# Random weights: the type, the width, the feed-forward width, the layers and the heads.
SHAPES = {
    "wide": ("mistral", 2048, 5632, 8, 32),
    "probed": ("olmo2", 1024, 2816, 8, 16),
    "7b_wide": ("mistral", 4096, 14336, 4, 32),
    "7b": ("mistral", 4096, 14336, 32, 32),
}


@dataclass
class Case:
    workload: Callable[[Any, "Case"], Callable[[], float]]
    batch: int = 0
    tokens: int = 0
    methods: tuple[str, ...] = ("lora", "llama_adapter", "v2")
    model: str | None = None  # one of SHAPES, in place of the real one
    adapter_len: int = 10
    share_of_layers: float | None = None  # adapted from the top, in place of each method's default
    checkpointing: bool = False
    has_floor: bool = True
    needs_gpu: bool = False
    round_share: float = 1.0


@dataclass
class Method:
    model: Any
    compared_with: str | None


def load_base(name: str, device: str, dtype: torch.dtype) -> Any:
    if name not in SHAPES:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, device_map=device)
    model_type, *sizes = SHAPES[name]
    fields = dict(
        zip(("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"), sizes, strict=True)
    )
    config = transformers.AutoConfig.for_model(
        model_type, **fields, num_key_value_heads=8, vocab_size=2048, eos_token_id=2
    )
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def twin(base: Any) -> Any:
    """A copy that shares the weights, so that every method finds them in the same caches."""
    return copy.deepcopy(base.requires_grad_(False), {id(parameter): parameter for parameter in base.parameters()})


def adapter_config(name: str, depth: int, case: Case) -> Any:
    layers = None if case.share_of_layers is None else round(depth * case.share_of_layers)
    if name == "lora":
        projections = [f"{kind}_proj" for kind in ("q", "k", "v", "o", "gate", "up", "down")]
        top = None if layers is None else list(range(depth - layers, depth))
        return peft.LoraConfig("CAUSAL_LM", r=16, lora_alpha=32, target_modules=projections, layers_to_transform=top)
    config_class = (
        trl_gqa_adapter.LlamaAdapterConfig if name == "llama_adapter" else trl_gqa_adapter.LlamaAdapterV2Config
    )
    return config_class("CAUSAL_LM", adapter_len=case.adapter_len, adapter_layers=layers)


@torch.no_grad()
def pretend_trained(model: Any) -> Any:
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.rand_like(parameter), alpha=1e-3)
    return model


def build_methods(base: Any, case: Case, names: list[str]) -> dict[str, Method]:
    methods, depth = {}, base.config.num_hidden_layers
    for name in names:
        model = pretend_trained(peft.get_peft_model(twin(base), adapter_config(name, depth, case)))
        layers = model.get_base_model().model.layers
        lowest = next(index for index, layer in enumerate(layers) if any(p.requires_grad for p in layer.parameters()))
        floor = f"frozen from layer {lowest}" if case.workload.__name__ == "training" else "bare"
        if case.checkpointing:
            model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        if case.has_floor and floor not in methods:
            methods[floor] = Method(twin(base) if floor == "bare" else _frozen(base, lowest, case.checkpointing), None)
        compared_with = floor if case.has_floor else None if name == "lora" else "lora"
        methods[name] = Method(_exported(model, base) if name == "exported" else model, compared_with)
    return methods


def _exported(model: Any, base: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Neither the adapter nor its base")
        trl_gqa_adapter.export(model, folder)
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=model.dtype)
    loaded.load_state_dict(base.state_dict(), assign=True)  # shared, as in `twin`. Their values cost no time.
    return loaded.requires_grad_(False).to(model.device)  # as the others are: torch picks some kernels by that


def _frozen(base: Any, lowest: int, checkpointing: bool) -> Any:
    """Gradients flow down to that layer, and no further."""
    model = twin(base)
    if checkpointing:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        if hasattr(model, "_require_grads_hook"):
            model.disable_input_require_grads()
    for layer in model.model.layers[:lowest]:
        layer.gradient_checkpointing = False
    model.model.layers[lowest].register_forward_pre_hook(lambda _, args: (args[0].detach().requires_grad_(), *args[1:]))
    return model
