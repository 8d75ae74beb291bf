"""The module that holds one host's parts. It hangs on the host as `adaption`, so base weights keep their paths."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, cast

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from trl_gqa_adapter.attention.attendance import Mark
from trl_gqa_adapter.attention.prompt_states import KeyReader, PromptStates, StatesByRow, Term, read_states
from trl_gqa_adapter.attention.reuse import reused
from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.patch_state import require_patches
from trl_gqa_adapter.tuner import mixed_batch
from trl_gqa_adapter.tuner.part import Part, PartPlan

if TYPE_CHECKING:

    class BaseTunerLayer:
        """Empty, so that mypy finds only the attributes that are defined here."""

else:
    from peft.tuners.tuners_utils import BaseTunerLayer

CANNOT_MERGE_FOR_A_WHILE = (
    "An adaption prompt cannot be merged, since it is a second softmax, and a merge of V2's scales cannot be undone "
    "exactly. For an adapter without prompts, use merge_and_unload()."
)


class AdaptionLayer(nn.Module):
    """PEFT takes this class for a piece of the base. A layer has it while another method is stacked on top."""

    def __init__(self) -> None:
        super().__init__()
        self.adapters = nn.ModuleDict()
        self.handles: list[RemovableHandle] = []  # of every hook that serves this layer
        self.mark = Mark()
        self._active_adapter: list[str] = []
        self._disable_adapters = False

    def active_parts(self) -> list[Part]:
        parts = self._parts
        return [] if self._disable_adapters else [parts[name] for name in self._active_adapter if name in parts]

    def parts_of(self, names: Iterable[str]) -> list[Part | None]:
        return list(map(self._parts.get, names))

    @property
    def _parts(self) -> dict[str, Part]:
        holder: Any = self._modules["adapters"]  # several times faster than the attribute, and read for each token
        parts: dict[str, Part] = holder._modules
        return parts

    def is_active(self) -> bool:
        rows = mixed_batch.rows_of(self)
        return any(part is not None for part in (self.active_parts() if rows is None else self.parts_of(rows)))

    def terms(self, attention: nn.Module, inputs: dict[str, Any], read_keys: KeyReader) -> Sequence[Term]:
        """For a layer of prompts."""
        self.mark.set()
        if (rows := mixed_batch.rows_of(self)) is not None:
            return reused((self, rows), self._terms_by_row, rows, attention, inputs, read_keys)
        return [reused(part, _term, part, attention, inputs, read_keys) for part in self.active_parts()]

    def _terms_by_row(
        self, rows: tuple[str, ...], attention: nn.Module, inputs: dict[str, Any], read_keys: KeyReader
    ) -> Sequence[Term]:
        by_shape: dict[object, dict[str, PromptStates]] = {}
        for name in dict.fromkeys(rows):
            if (part := self.parts_of([name])[0]) is not None:
                with mixed_batch.only(name):  # so that the prompt passes through its own adapter's scales
                    states = read_states(part, attention, inputs, read_keys)[0]
                by_shape.setdefault((states.keys.shape, states.gate.shape), {})[name] = states
        return [StatesByRow([alike.get(name) for name in rows]) for alike in by_shape.values()]

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        require_patches("save an adaption prompt")  # stock PEFT would write keys that nothing loads
        super()._save_to_state_dict(*args, **kwargs)


class SwitchableLayer(AdaptionLayer, BaseTunerLayer):
    """A `BaseTunerLayer`, so that PEFT's status calls and transformers' adapter methods find it as they find LoRA."""

    adapter_layer_names = ("adapters",)

    def set_adapter(self, adapter_names: str | list[str], inference_mode: bool = False) -> None:
        self._active_adapter = as_names(adapter_names)
        for name, part in self.adapters.items():
            part.requires_grad_(name in self._active_adapter and not inference_mode)

    def enable_adapters(self, enabled: bool) -> None:
        self._disable_adapters = not enabled

    def merge(self, *args: object, **kwargs: object) -> NoReturn:
        raise AdapterError(CANNOT_MERGE_FOR_A_WHILE)

    def get_base_layer(self) -> NoReturn:
        raise AttributeError("An AdaptionLayer wraps no layer.")  # so that hasattr(layer, "weight") is False

    def _move_adapter_to_device_of_base_layer(self, *args: object, **kwargs: object) -> None:
        """PEFT calls this after loading onto the meta device, where our parameters never are."""


def _term(part: Part, attention: nn.Module, inputs: dict[str, Any], read_keys: KeyReader) -> Term:
    """In a LoRA's mixed batch, each row's LoRA makes other keys and values of the prompt."""
    hooks = (hook for module in attention.children() for hook in module._forward_pre_hooks.values())
    names = (hook.keywords.get("adapter_names") for hook in hooks if isinstance(hook, partial))  # PEFT's own hooks
    rows = max([len(each) for each in names if each] or [1])
    states = read_states(part, attention, inputs, read_keys, rows)
    return states[0] if rows == 1 else StatesByRow(states)


def as_names(names: str | list[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def attach_layer(plan: PartPlan) -> AdaptionLayer:
    layer = plan.host.adaption = SwitchableLayer().train(plan.host.training)
    plan.attach(layer.handles)
    layer.handles.append(plan.host._register_load_state_dict_pre_hook(accept_saved_keys, with_module=True))
    return layer


def detach_layer(host: nn.Module, layer: AdaptionLayer) -> None:
    for handle in layer.handles:
        handle.remove()
    del host.adaption


def accept_saved_keys(host: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Let `model.load_state_dict(adapter_file)` reach the active adapter, as it does with stock PEFT."""
    layer = cast(AdaptionLayer, host.adaption)
    parts = {name: cast(Part, part) for name, part in layer.adapters.items()}
    for tensor_name in {name for part in parts.values() for name in part.tensor_names}:
        if (key := prefix + tensor_name) in state_dict:
            require_patches("load an adaption prompt")
            active = [name for name in layer._active_adapter if name in parts]
            if len(active) != 1:
                raise AdapterError(f"{key} could belong to any of {list(parts)}. Use load_adapter().")
            value = parts[active[0]].unscaled(tensor_name, state_dict.pop(key))
            state_dict[f"{prefix}adaption.adapters.{active[0]}.{tensor_name}"] = value
