"""The models that `benchmarks.cost` compares."""

import copy
from dataclasses import dataclass
from typing import Any

import peft
import torch
import transformers

import trl_gqa_adapter

SHAPES = {  # the second is Mistral-7B's
    "cpu": {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 8, "vocab_size": 2048},
    "gpu": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 32000},
}


@dataclass
class Case:
    name: str
    batch: int
    tokens: int
    layers: int  # how many are adapted, from the top
    adapter_len: int = 10
    checkpointing: bool = False
    new_tokens: int = 0  # more than none makes it a decoding case
    compiled: bool = False
    round_share: float = 1.0


@dataclass
class Method:
    model: Any
    is_ours: bool

    def activate(self) -> None:
        trl_gqa_adapter.patch() if self.is_ours else trl_gqa_adapter.unpatch()


def build_base(shape: str, width: int | None, device: str, dtype: torch.dtype) -> Any:
    sizes = SHAPES[shape] | ({"hidden_size": width, "intermediate_size": width, "vocab_size": width} if width else {})
    config = transformers.MistralConfig(**sizes, num_attention_heads=32, num_key_value_heads=8, sliding_window=None)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).requires_grad_(False)


def build_methods(base: Any, case: Case, names: list[str]) -> dict[str, Method]:
    lowest = base.config.num_hidden_layers - case.layers
    prompt = {"adapter_len": case.adapter_len, "adapter_layers": case.layers, "task_type": "CAUSAL_LM"}
    lora = {"r": 8, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM", "init_lora_weights": False}
    methods = {}
    for name in names:
        method = methods[name] = Method(copy.deepcopy(base, {id(p): p for p in base.parameters()}), name == "ours")
        method.activate()
        if name == "lora":
            layers = list(range(lowest, lowest + case.layers))
            method.model = peft.get_peft_model(method.model, peft.LoraConfig(**lora, layers_to_transform=layers))
        elif name != "floor":
            method.model = peft.get_peft_model(method.model, peft.AdaptionPromptConfig(**prompt))
        for key, parameter in method.model.named_parameters():
            if key.endswith("adaption_gate"):
                parameter.data.fill_(0.5)
        if case.checkpointing:
            method.model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        if name == "floor" and not case.new_tokens:
            _start_gradients_at(method.model, lowest, case.checkpointing)
    return methods


def _start_gradients_at(model: Any, layer: int, checkpointing: bool) -> None:
    if checkpointing and hasattr(model, "_require_grads_hook"):
        model.disable_input_require_grads()
    layers = model.model.layers
    layers[layer].register_forward_pre_hook(lambda _, args: (args[0].detach().requires_grad_(), *args[1:]))
