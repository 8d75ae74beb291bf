"""The module that holds one host's parts of one kind. It is a child of the host, so base weights keep their paths."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NoReturn, cast

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from trl_gqa_adapter.attention.prompt_states import KeyReader, PromptStates, StatesByRow, Term, read_states
from trl_gqa_adapter.attention.reuse import reused
from trl_gqa_adapter.compat import Kwargs
from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.parts.part import Part, PartPlan
from trl_gqa_adapter.patch_state import require_patches
from trl_gqa_adapter.per_thread import PerThread

if TYPE_CHECKING:

    class BaseTunerLayer:
        """Empty, so that mypy finds only the attributes that are defined here."""

else:
    from peft.tuners.tuners_utils import BaseTunerLayer

RowNames = PerThread[tuple[str, ...]]  # `adapter_names`: the adapter for each row of the batch, if a call gave them
CANNOT_MERGE_FOR_A_WHILE = (
    "An adaption prompt cannot be merged, since it is a second softmax, and a merge of V2's scales cannot be undone "
    "exactly. For an adapter without prompts, use merge_and_unload()."
)


class AdaptionLayer(nn.Module):
    """PEFT takes this class for a piece of the base. A layer has it while another method is stacked on top."""

    def __init__(self, row_names: RowNames) -> None:
        super().__init__()
        self.row_names = row_names
        self.adapters = nn.ModuleDict()
        self.handles: list[RemovableHandle] = []  # of every hook that serves this layer
        self.was_called: PerThread[bool] = PerThread()
        self._active_adapter: list[str] = []
        self._disable_adapters = False

    def active_parts(self) -> list[Part]:
        parts = self._parts
        return [] if self._disable_adapters else [parts[name] for name in self._active_adapter if name in parts]

    def parts_of(self, names: Iterable[str]) -> list[Part | None]:
        return list(map(self._parts.get, names))

    @property
    def _parts(self) -> dict[str, Part]:
        # This is read for each token, and is several times faster than the attribute.
        return cast("dict[str, Part]", cast(nn.Module, self._modules["adapters"])._modules)

    def is_active(self) -> bool:
        rows = self.row_names.get()
        return any(part is not None for part in (self.active_parts() if rows is None else self.parts_of(rows)))

    def terms(self, attention: nn.Module, inputs: Kwargs, read_keys: KeyReader) -> Sequence[Term]:
        """For a layer of prompts."""
        self.was_called.set(True)
        if (rows := self.row_names.get()) is not None:
            return reused((self, rows), self._terms_by_row, rows, attention, inputs, read_keys)
        return [reused(part, _term, part, attention, inputs, read_keys) for part in self.active_parts()]

    def _terms_by_row(
        self, rows: tuple[str, ...], attention: nn.Module, inputs: Kwargs, read_keys: KeyReader
    ) -> Sequence[Term]:
        by_shape: dict[object, dict[str, PromptStates]] = {}
        for name in dict.fromkeys(rows):
            if (part := self.parts_of([name])[0]) is not None:
                with self.row_names.set_to((name,)):  # so that the prompt passes through its own adapter's scales
                    states = read_states(part, attention, inputs, read_keys)[0]
                by_shape.setdefault((states.keys.shape, states.gate.shape), {})[name] = states
        return [StatesByRow([alike.get(name) for name in rows]) for alike in by_shape.values()]

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        require_patches("save an adaption prompt")  # stock PEFT would write keys that nothing loads
        super()._save_to_state_dict(destination, prefix, keep_vars)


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


def _term(part: Part, attention: nn.Module, inputs: Kwargs, read_keys: KeyReader) -> Term:
    """In a LoRA's mixed batch, each row's LoRA makes other keys and values of the prompt."""
    hooks = (hook for module in attention.children() for hook in module._forward_pre_hooks.values())
    names = (hook.keywords.get("adapter_names") for hook in hooks if isinstance(hook, partial))  # PEFT's own hooks
    rows = max([len(each) for each in names if each] or [1])
    states = read_states(part, attention, inputs, read_keys, rows)
    return states[0] if rows == 1 else StatesByRow(states)


def as_names(names: str | list[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def layer_on(host: nn.Module, slot: str) -> AdaptionLayer:
    return cast(AdaptionLayer, host._modules[slot])


def attach_layer(plan: PartPlan, row_names: RowNames) -> AdaptionLayer:
    layer = SwitchableLayer(row_names).train(plan.host.training)
    plan.host.add_module(plan.slot, layer)
    plan.attach(layer.handles)
    accept = partial(accept_saved_keys, plan.slot)
    layer.handles.append(plan.host._register_load_state_dict_pre_hook(accept, with_module=True))
    return layer


def detach_layer(plan: PartPlan) -> None:
    for handle in layer_on(plan.host, plan.slot).handles:
        handle.remove()
    delattr(plan.host, plan.slot)


def accept_saved_keys(slot: str, host: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Let `model.load_state_dict(adapter_file)` reach the active adapter, as it does with stock PEFT."""
    layer = layer_on(host, slot)
    parts = {name: cast(Part, part) for name, part in layer.adapters.items()}
    for tensor_name in {name for part in parts.values() for name in part.tensor_names}:
        if (key := prefix + tensor_name) in state_dict:
            require_patches("load an adaption prompt")
            active = [name for name in layer._active_adapter if name in parts]
            if len(active) != 1:
                raise AdapterError(f"{key} could belong to any of {list(parts)}. Use load_adapter().")
            value = parts[active[0]].in_steps(tensor_name, state_dict.pop(key))
            state_dict[f"{prefix}{slot}.adapters.{active[0]}.{tensor_name}"] = value


class OutputHook:
    """A forward hook that passes the host's output through `change(part, output)` for each active part."""

    def __init__(self, slot: str, change: Callable[[Part, Tensor], Tensor]) -> None:
        self.slot, self.change = slot, change

    def __call__(self, host: nn.Module, args: object, output: Tensor) -> Tensor:
        layer = layer_on(host, self.slot)
        layer.was_called.set(True)
        if layer.row_names.get() is not None:
            raise AdapterError(f"adapter_names cannot choose among the parts in {self.slot}. Use set_adapter().")
        for part in layer.active_parts():
            output = self.change(part, output)
        return output
