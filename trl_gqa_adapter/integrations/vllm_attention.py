"""An exported model's prompts in vLLM. Only the attention layers that have a prompt are changed."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size
from vllm.model_executor.layers.attention.attention import Attention
from vllm.model_executor.models.utils import extract_layer_index

from trl_gqa_adapter.attention.maths import add_prompt_attention, fold_prompt
from trl_gqa_adapter.attention.prompt_states import PromptStates
from trl_gqa_adapter.errors import SeamError, UnsupportedModelError, installed_version
from trl_gqa_adapter.models.families import VLLM_TYPES
from trl_gqa_adapter.storage import exported

USE_TRANSFORMERS = "Serve it with transformers, or train with LlamaAdapterV2Config(adapter_layers=0)."


class FoldedPrompt(nn.Module):
    """Scaled keys and gated values for this rank's query heads."""

    def __init__(self, states: PromptStates, layer: Any, config: Any, device: torch.device) -> None:
        super().__init__()
        heads, own = config.num_attention_heads, layer.num_heads
        widths = (states.keys.shape[-1], states.values.shape[-1])
        if own * get_tensor_model_parallel_world_size() != heads or widths != (layer.head_size, layer.head_size_v):
            reason = f"vLLM lays out the heads of {layer.layer_name} in another way"
            raise UnsupportedModelError(config.model_type, reason, USE_TRANSFORMERS)
        folded = fold_prompt(
            states.keys, states.values, states.gate.expand(heads), heads, layer.dtype, layer.impl.scale
        )
        for name, tensor in zip(("keys", "values"), folded, strict=True):
            share = tensor.narrow(0, get_tensor_model_parallel_rank() * own, own)
            self.register_buffer(name, share.to(device, copy=True), persistent=False)


class PromptedAttention(Attention):
    prompts: Any
    prompt_softcap: float | None
    has_applied_prompts = False

    def forward(self, query: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        output: Tensor = super().forward(query, *args, **kwargs)
        heads_first = query.reshape(1, -1, self.num_heads, self.head_size).transpose(1, 2)
        for prompt in self.prompts:
            output = add_prompt_attention(output, heads_first, prompt.keys, prompt.values, self.prompt_softcap)
            self.has_applied_prompts = True
        return output


def expect_prompts(model: Any, config: Any, block: Mapping[str, Any], has_some_layers_only: bool) -> None:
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
    for layer in layers.values():
        layer.__class__, layer.prompts = PromptedAttention, nn.ModuleList()
        layer.prompt_softcap = getattr(config, "attn_logit_softcapping", None)
    load_weights = model.load_weights

    def load_with_prompts(weights: Iterable[tuple[str, Tensor]]) -> object:
        tensors: list[tuple[str, Tensor]] = []
        loaded = load_weights(_setting_prompts_aside(weights, tensors))
        device = next(model.parameters()).device
        if tensors or not all(layer.prompts for layer in layers.values()):  # a later update may leave them out
            prompts = exported.read_prompts(block, tensors)
            for index, layer in layers.items():
                layer.prompts = nn.ModuleList(FoldedPrompt(states, layer, config, device) for states in prompts[index])
        return loaded

    def check_first_pass(*_: object) -> None:
        if skipped := [layer.layer_name for layer in layers.values() if not layer.has_applied_prompts]:
            raise SeamError(f"vLLM {installed_version('vllm')} ran {skipped[0]} without its prompt. {USE_TRANSFORMERS}")
        check.remove()

    model.load_weights = load_with_prompts
    check = model.register_forward_hook(check_first_pass)


def _setting_prompts_aside(
    weights: Iterable[tuple[str, Tensor]], prompts: list[tuple[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    for key, tensor in weights:
        if exported.is_prompt_key(key):
            prompts.append((key, tensor.clone()))  # a streaming loader reuses its buffer
        else:
            yield key, tensor
