"""Tells the libraries' code from a user's own. A shortcut is taken only where no code could notice it."""

from collections.abc import Collection
from functools import partial
from typing import Any

from torch import nn
from torch.nn.modules import module as global_hooks

# Their forwards and forward hooks compute, move or count tensors. They never read an activation's gradient, and never
# change an adapter. The last is where transformers puts a model's remote code.
KNOWN_LIBRARIES = {"torch", "transformers", "peft", "trl", "accelerate", "trl_gqa_adapter"}
KNOWN_LIBRARIES |= {"bitsandbytes", "deepspeed", "kernels", "liger_kernel", "transformers_modules"}


def is_known(code: Any, libraries: Collection[str] = KNOWN_LIBRARIES) -> bool:
    """Judged by where each level of a callable was written. `__module__` would not do: wrappers copy it."""
    if isinstance(code, partial):
        parts = (code.func, getattr(code, "__wrapped__", code.func))  # accelerate's forward keeps the old one here
        return all(is_known(part, libraries) for part in parts)
    home: str = code.__globals__.get("__name__", "") if hasattr(code, "__globals__") else type(code).__module__
    inner = getattr(code, "__wrapped__", None)
    return home.partition(".")[0] in libraries and (inner is None or is_known(inner, libraries))


def runs_known_code(module: nn.Module, libraries: Collection[str] = KNOWN_LIBRARIES) -> bool:
    """Of the module's forward and its forward hooks. Its children do not count."""
    code = (module.forward, *module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return all(is_known(each, libraries) for each in code)


def has_known_global_hooks(libraries: Collection[str] = KNOWN_LIBRARIES) -> bool:
    hooks = (*global_hooks._global_forward_pre_hooks.values(), *global_hooks._global_forward_hooks.values())
    return all(is_known(hook, libraries) for hook in hooks)
