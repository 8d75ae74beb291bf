"""The keys and values that each layer makes of its running prompts, which is how an export stores them."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from trl_gqa_adapter.attention import seams
from trl_gqa_adapter.attention.prompt_states import KeyReader, PromptStates, input_names, prompts_of
from trl_gqa_adapter.compat import Args, Kwargs, named_arguments
from trl_gqa_adapter.models.base_weights import execution_device
from trl_gqa_adapter.models.decoder import SLOT, Decoder, find_supported_decoder, in_eval_mode
from trl_gqa_adapter.storage.exported import Prompts


class _Reader(nn.Module):
    """Lets `functional_call` lend the attention module other weights for something else than its forward."""

    def __init__(self, attention: nn.Module) -> None:
        super().__init__()
        self.attention = attention

    def forward(self, inputs: Kwargs, read_keys: KeyReader) -> object:
        return prompts_of(self.attention).terms(self.attention, inputs, read_keys)


@torch.no_grad()
def prompt_states(model: nn.Module, dtype: torch.dtype) -> Prompts:
    """They are worked out in fp32, so that a 16-bit model loses nothing when it is exported in more."""
    if not any(SLOT in module._modules for module in model.modules()):
        return {}
    decoder, found = find_supported_decoder(model), {}
    with in_eval_mode(decoder.owner):
        for index, inputs in _layer_inputs(decoder).items():
            reader = _Reader(decoder.attentions[index])
            weights = {name: _widened(weight) for name, weight in reader.named_parameters()}
            arguments = (tree_map(_widened, inputs), seams.key_reader(decoder))
            terms = torch.func.functional_call(reader, weights, arguments)
            found[index] = [PromptStates(each.keys.to(dtype), each.values.to(dtype), each.gate) for each in terms]
    return found


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16) else value


def _layer_inputs(decoder: Decoder) -> dict[int, Kwargs]:
    """The arguments of each attention module with a running prompt, in a pass over one token."""
    holders = {attention: index for index, attention in decoder.attentions.items() if SLOT in attention._modules}
    indices = {attention: index for attention, index in holders.items() if prompts_of(attention).is_active()}
    found = {}

    def note(attention: nn.Module, args: Args, kwargs: Kwargs) -> None:
        found[indices[attention]] = named_arguments(input_names(attention), args, kwargs)

    with ExitStack() as hooks:
        for attention in indices:
            hooks.enter_context(attention.register_forward_pre_hook(note, with_kwargs=True))
        if indices:
            ids = torch.zeros(1, 1, dtype=torch.long, device=execution_device(decoder.owner))
            decoder.owner(input_ids=ids, use_cache=False)
    return found
