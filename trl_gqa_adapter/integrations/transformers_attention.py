"""What is patched in for every transformers user, with or without an adapter. It must not import peft."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from trl_gqa_adapter.attention.reuse import for_one_generation


def generate(original: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("custom_generate"):  # a loop that is not transformers' own
        return original(model, *args, **kwargs)
    with for_one_generation(model, (*args, *kwargs.values())):
        return original(model, *args, **kwargs)


def stock_attribute(name: str) -> property:
    """Lets a script read a plain prompt's tensor off the attention module, where stock PEFT keeps it."""

    def read(attention: Any) -> Tensor:
        parts = attention.adaption.active_parts()
        if len(parts) != 1 or parts[0].scale(name) != 1:  # a scaled parameter would pass for the true value
            raise AttributeError(name)
        tensor: Tensor = getattr(parts[0], name)
        return tensor

    return property(read)
