"""A model's tensors with its running adapters folded in, one layer at a time. The model is never written to."""

from collections.abc import Iterator

import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from trl_gqa_adapter.compat import uncompiled
from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.models.copies import shallow_copy, with_own_weights
from trl_gqa_adapter.models.decoder import base_children, base_of, unwrapped
from trl_gqa_adapter.parts.prompt import PromptPlan
from trl_gqa_adapter.tuner import extra_modules
from trl_gqa_adapter.tuner.merging import by_host, folded_copy
from trl_gqa_adapter.tuner.record import records_in

Layers = list[tuple[str, nn.Module]]  # each with the prefix of its keys


class Folding:
    """Keys are those of the bare model. Prompts do not fold, and are left out."""

    def __init__(self, model: nn.Module, dtype: torch.dtype | None = None) -> None:
        """With a `dtype`, a weight is widened to it before anything is folded in."""
        self.model, self.dtype = model, dtype
        self.stand_ins = extra_modules.running_modules(extra_modules.extras_in(model))
        running = (pair for record in records_in(model) for pair in record.running_parts())
        self.parts = by_host((plan, part) for plan, part in running if not isinstance(plan, PromptPlan))

    def unfolded(self) -> dict[str, Tensor]:
        """The tensors before folding, which cost no memory. Raises if anything is known not to fold."""
        inside = set(self.model.modules())
        for plan, part in (pair for pairs in self.parts.values() for pair in pairs):
            if plan.host not in inside:
                raise AdapterError(f"{plan.path} of layer {plan.index} was replaced after the adapter was added to it.")
            if not all(value.isfinite().all() for value in part.parameters()):
                raise AdapterError(
                    f"The adapter holds NaN or inf in {plan.path} of layer {plan.index}. Its run diverged."
                )
            plan.prepare_fold(part)
        return dict(_tensors(self._plain(self.model, "", None, folds=False), ""))

    def pieces(self) -> Iterator[dict[str, Tensor]]:
        """All that is outside the layers, and then each layer."""
        layers: Layers = []
        yield dict(_tensors(self._plain(self.model, "", layers), ""))
        for prefix, layer in layers:
            yield dict(_tensors(self._plain(layer, prefix, None), prefix))

    @torch.no_grad()
    def _plain(self, module: nn.Module, prefix: str, layers: Layers | None, folds: bool = True) -> nn.Module:
        """A copy without adapters, which shares the weights that none changes. `layers` takes the layers out of it."""
        module = unwrapped(uncompiled(module))
        module = self.stand_ins.get(module, module)
        if isinstance(module, BaseTunerLayer):
            return self._with_other_method(module, prefix, folds)
        plain = shallow_copy(module)
        children = base_children(module)
        if isinstance(module, nn.ModuleList) and layers is not None:
            layers += [(f"{prefix}{name}.", child) for name, child in children.items()]
            children = {}
        plain._modules = {
            name: self._plain(child, f"{prefix}{name}.", layers, folds) for name, child in children.items()
        }
        return folded_copy(plain, self.parts[module], self.dtype) if folds and module in self.parts else plain

    def _with_other_method(self, layer: BaseTunerLayer, prefix: str, folds: bool) -> nn.Module:
        """LoRA and its kin wrap the module that V2 scales, so they are merged second, by their own code."""
        if not hasattr(layer, "base_layer"):
            raise AdapterError("Exporting a LoRA needs peft 0.7 or later.")
        plain = self._plain(layer.base_layer, prefix, None, folds)
        active = [] if layer.disable_adapters else layer.active_adapters
        names = [name for name in active if extra_modules.adapter_parameters(layer, name)]
        variants = {**getattr(layer, "use_dora", {}), **getattr(layer, "lora_variant", {})}
        is_plain_lora = isinstance(layer, LoraLayer) and not any(map(variants.get, names))
        if base_of(layer) in self.parts and (layer.merged or (names and not is_plain_lora)):
            raise AdapterError(f"Cannot fold {prefix[:-1]}: only a plain, unmerged LoRA folds with V2's scales.")
        if layer.merged:  # PEFT then runs the base's weights alone, or takes the merge back if it is disabled
            if layer.disable_adapters:
                raise AdapterError(f"{prefix[:-1]} holds a merged adapter that is disabled. Call unmerge_adapter().")
            return plain
        if folds and names:
            plain = with_own_weights(plain, self.dtype)
            twin = shallow_copy(layer)
            twin.base_layer, twin.merged_adapters, twin._caches = plain, [], {}
            try:
                twin.merge(adapter_names=names)
            except (NotImplementedError, RuntimeError) as error:
                raise AdapterError(f"Cannot fold {prefix[:-1]}, since PEFT cannot merge it: {error}") from error
        return plain


def _tensors(module: nn.Module, prefix: str) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None and name not in module._non_persistent_buffers_set:
            yield prefix + name, tensor.detach()
    for name, child in module.named_children():
        yield from _tensors(child, f"{prefix}{name}.")
