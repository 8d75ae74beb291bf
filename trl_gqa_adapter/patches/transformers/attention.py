"""What is patched in for every transformers user, with or without an adapter. It must not import peft."""

from typing import Any

from torch import Tensor, nn

from trl_gqa_adapter.attention.reuse import for_one_generation
from trl_gqa_adapter.patches.call import Call


def generate(call: Call, model: nn.Module, *, custom_generate: object = None) -> object:
    if custom_generate:  # a loop that is not transformers' own
        return call()
    with for_one_generation(model, (*call.args[1:], *call.kwargs.values())):
        return call()


def stock_attribute(name: str) -> property:
    """Lets a script read a plain prompt's tensor off the attention module, where stock PEFT keeps it."""

    def read(attention: Any) -> Tensor:
        parts = attention.adaption.active_parts()
        # With a step size, the parameter would pass for the true value.
        if len(parts) != 1 or parts[0].step_size(name) != 1:
            raise AttributeError(name)
        tensor: Tensor = getattr(parts[0], name)
        return tensor

    return property(read)
