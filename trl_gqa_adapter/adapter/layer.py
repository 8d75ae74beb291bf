"""The module that holds an attention layer's adapters. It hangs on the layer, so base weights keep their paths."""

import inspect
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from trl_gqa_adapter.adapter import dispatch_seam, hook_seam
from trl_gqa_adapter.adapter.decoder import Decoder
from trl_gqa_adapter.adapter.families import Keys
from trl_gqa_adapter.adapter.prompt import KINDS, GatedPrompt
from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.switch import require_patches

CANNOT_MERGE = (
    "An adaption prompt cannot be merged into the base weights: it is a second softmax over keys of its own, which no "
    "change to a projection reproduces. Keep the adapter beside the base with save_pretrained(), or drop it with "
    "unload()."
)


class AdaptionLayer(nn.Module, BaseTunerLayer):
    """A `BaseTunerLayer`, so that PEFT's status calls and transformers' adapter methods find it as they find LoRA."""

    adapter_layer_names = ("adapters",)

    def __init__(self, attention: nn.Module, index: int, probes: bool) -> None:
        super().__init__()
        self.adapters = nn.ModuleDict()
        self.index = index
        self.probes = probes
        # The input comes first even where a wrapper hides the signature.
        self.argument_names = ("hidden_states", *tuple(inspect.signature(type(attention).forward).parameters)[2:])
        self.merged_adapters: list[str] = []
        self._active_adapter: list[str] = []
        self._disable_adapters = False

    def active_prompts(self) -> list[GatedPrompt]:
        adapters: Any = self.adapters
        return [] if self._disable_adapters else [adapters[name] for name in self._active_adapter if name in adapters]

    def set_adapter(self, adapter_names: str | list[str], inference_mode: bool = False) -> None:
        self._active_adapter = [adapter_names] if isinstance(adapter_names, str) else list(adapter_names)
        for name, prompt in self.adapters.items():
            prompt.requires_grad_(name in self._active_adapter and not inference_mode)

    def enable_adapters(self, enabled: bool) -> None:
        self._disable_adapters = not enabled

    def merge(self, *args: Any, **kwargs: Any) -> None:
        raise AdapterError(CANNOT_MERGE)

    def get_base_layer(self) -> nn.Module:
        raise AttributeError("An AdaptionLayer wraps no layer.")  # so that hasattr(layer, "weight") is False

    def _move_adapter_to_device_of_base_layer(self, *args: Any, **kwargs: Any) -> None:
        """PEFT calls this after loading onto the meta device, where our parameters never are."""

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        require_patches("save an adaption prompt")  # stock PEFT would write keys that nothing loads
        super()._save_to_state_dict(*args, **kwargs)


def adaption_layers(model: nn.Module) -> list[AdaptionLayer]:
    return [module for module in model.modules() if isinstance(module, AdaptionLayer)]


def attach_layer(decoder: Decoder, index: int) -> AdaptionLayer:
    attention = decoder.attentions[index]
    if not hasattr(attention, "adaption"):
        attention.adaption = AdaptionLayer(attention, index, decoder.keys is Keys.PROBE).train(attention.training)
        (dispatch_seam if decoder.has_dispatch else hook_seam).attach(attention)
        attention._register_load_state_dict_pre_hook(accept_saved_keys, with_module=True)
    layer: AdaptionLayer = attention.adaption
    return layer


def accept_saved_keys(attention: Any, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """Let `model.load_state_dict(adapter_file)` reach the active adapter, as it does with stock PEFT."""
    for kind in KINDS:
        if prefix + kind in state_dict:
            require_patches("load an adaption prompt")
            layer = attention.adaption
            names = [name for name in layer.active_adapters if name in layer.adapters]
            if len(names) != 1:
                raise AdapterError(f"{prefix}{kind} could belong to any of {list(layer.adapters)}. Use load_adapter().")
            scale = layer.adapters[names[0]].scale(kind)
            state_dict[f"{prefix}adaption.adapters.{names[0]}.{kind}"] = state_dict.pop(prefix + kind) / scale


def detach_layers(model: nn.Module) -> None:
    """Remove the layers, and each hook that this package's adapter code has put on the model."""
    for module in list(model.modules()):
        if isinstance(getattr(module, "_modules", {}).get("adaption"), AdaptionLayer):
            del module.adaption
        for hooks in (module._forward_pre_hooks, module._forward_hooks, module._load_state_dict_pre_hooks):
            for key, hook in list(hooks.items()):
                if getattr(getattr(hook, "hook", hook), "__module__", "").startswith(f"{__package__}."):
                    del hooks[key]
