"""An exported model's prompts in vLLM. Only the attention layers that have a prompt are changed."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size
from vllm.model_executor.layers.attention.attention import Attention
from vllm.model_executor.models.utils import extract_layer_index

from trl_gqa_adapter.attention.maths import add_prompt_attention, fold_prompt
from trl_gqa_adapter.errors import AdapterError, SeamError, UnsupportedModelError, installed_version
from trl_gqa_adapter.models.families import VLLM_TYPES
from trl_gqa_adapter.storage import exported

USE_TRANSFORMERS = "Serve it with transformers, or train with LlamaAdapterV2Config(adapter_layers=0)."


class FoldedPrompt(nn.Module):
    """Scaled keys and gated values for this rank's query heads.

    They are allocated once and then overwritten, since a CUDA graph reads them by their address.
    """

    def __init__(self, length: int, layer: Attention, config: PretrainedConfig) -> None:
        super().__init__()
        self.heads, self.scaling = config.num_attention_heads, layer.impl.scale
        if layer.num_heads * get_tensor_model_parallel_world_size() != self.heads:
            reason = f"vLLM lays out the heads of {layer.layer_name} in another way"
            raise UnsupportedModelError(config.model_type, reason, USE_TRANSFORMERS)
        self.keys = torch.zeros(layer.num_heads, length, layer.head_size, dtype=layer.dtype)
        self.values = torch.zeros(layer.num_heads, length, layer.head_size_v, dtype=layer.dtype)
        # Sleep mode saves buffers. But a reload takes them off the module while it runs, so they have two names.
        self.register_buffer("kept_keys", self.keys, persistent=False)
        self.register_buffer("kept_values", self.values, persistent=False)
        self.received: dict[str, Tensor] = {}

    def has_received(self, key: str) -> bool:
        return key.rpartition(".")[2] in self.received

    @torch.no_grad()
    def receive(self, key: str, tensor: Tensor) -> None:
        """Its three tensors can come in any order, in several calls, and again."""
        name = key.rpartition(".")[2]
        fits = len(tensor) in (1, self.heads) if name == "gate" else tensor.shape[1:] == getattr(self, name).shape[1:]
        if not fits or not tensor.isfinite().all():
            raise AdapterError(f"{key} is not finite, or its shape {tuple(tensor.shape)} does not fit this model.")
        self.received[name] = tensor.to("cpu", copy=True)  # a streaming loader reuses its buffer
        if len(self.received) == len(exported.STATE_NAMES):
            keys, values, gate = (self.received[name] for name in exported.STATE_NAMES)
            folded = fold_prompt(keys, values, gate.expand(self.heads), self.heads, self.keys.dtype, self.scaling)
            for own, of_all_ranks in zip((self.keys, self.values), folded, strict=True):
                own.copy_(of_all_ranks.narrow(0, get_tensor_model_parallel_rank() * len(own), len(own)))


class PromptedAttention(Attention):
    prompts: Iterable[FoldedPrompt]
    prompt_softcap: float | None
    has_applied_prompts = False

    def forward(self, query: Tensor, *args: object, **kwargs: object) -> Tensor:
        output: Tensor = super().forward(query, *args, **kwargs)
        heads_first = query.reshape(1, -1, self.num_heads, self.head_size).transpose(1, 2)
        for prompt in self.prompts:
            output = add_prompt_attention(output, heads_first, prompt.keys, prompt.values, self.prompt_softcap)
            self.has_applied_prompts = True
        return output


def expect_prompts(model: Any, config: PretrainedConfig, block: Mapping[str, Any], has_some_layers_only: bool) -> None:
    """The prompts arrive among the weights, whichever loader and store those come from."""
    if config.model_type not in VLLM_TYPES:
        reason = f"in vLLM they are tested on {', '.join(sorted(VLLM_TYPES))} only"
        raise UnsupportedModelError(config.model_type, reason, USE_TRANSFORMERS)
    wanted = set(map(int, block["prompt_lengths"]))
    found = {extract_layer_index(each.layer_name): each for each in model.modules() if type(each) is Attention}
    if wanted - found.keys() and not has_some_layers_only:
        reason = f"vLLM has no plain attention in layer {min(wanted - found.keys())}"
        raise UnsupportedModelError(config.model_type, reason, USE_TRANSFORMERS)
    layers = {index: found[index] for index in wanted & found.keys()}
    receivers: dict[str, FoldedPrompt | None] = dict.fromkeys(exported.listed_keys(block))  # None: on another rank
    for index, layer in layers.items():
        prompts = [FoldedPrompt(length, layer, config) for length in block["prompt_lengths"][str(index)]]
        layer.__class__, layer.prompts = PromptedAttention, nn.ModuleList(prompts)
        layer.prompt_softcap = getattr(config, "attn_logit_softcapping", None)
        for number, prompt in enumerate(prompts):
            receivers |= dict.fromkeys(exported.keys_of(index, number), prompt)
    load_weights = model.load_weights

    def check_first_pass(*_: object) -> None:
        if absent := [key for key, prompt in receivers.items() if prompt and not prompt.has_received(key)]:
            raise AdapterError(f"vLLM has not loaded {absent[0]}. {exported.PROMPTS_FILE} is missing, or lacks it.")
        if skipped := [layer.layer_name for layer in layers.values() if not layer.has_applied_prompts]:
            raise SeamError(f"vLLM {installed_version('vllm')} ran {skipped[0]} without its prompt. {USE_TRANSFORMERS}")
        check.remove()

    model.load_weights = lambda weights: load_weights(_taking_prompts(weights, receivers))
    check = model.register_forward_hook(check_first_pass)


def _taking_prompts(
    weights: Iterable[tuple[str, Tensor]], receivers: Mapping[str, FoldedPrompt | None]
) -> Iterator[tuple[str, Tensor]]:
    for key, tensor in weights:
        if not exported.is_prompt_key(key):
            yield key, tensor
        elif key not in receivers:
            raise AdapterError(f"The weights hold {key}, which the served model's config.json does not list.")
        elif (prompt := receivers[key]) is not None:
            prompt.receive(key, tensor)
