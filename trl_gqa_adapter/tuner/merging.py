"""Writes adapters into the base's own weights: all of them, or nothing."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import nn

from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.models.copies import with_own_weights
from trl_gqa_adapter.parts.part import Part, PartPlan
from trl_gqa_adapter.tuner.record import Record


def merge(model: nn.Module, record: Record, names: list[str]) -> None:
    adapters = [record.adapter(name) for name in names]
    pairs = record.parts_in_order(adapters)
    folds = [plan.prepare_fold(part) for plan, part in pairs]
    if not all(parameter.isfinite().all() for adapter in adapters for parameter in adapter.parameters()):
        raise AdapterError("Cannot merge an adapter that holds NaN or inf. Its run has probably diverged.")
    owners = Counter(weight for module in model.modules() for weight in module.parameters(recurse=False))
    inside = set(model.modules())
    for host, own in by_host(pairs).items():
        place = f"{own[0][0].path} of layer {own[0][0].index}"
        if host not in inside:
            raise AdapterError(f"Cannot merge into {place}, which was replaced after the adapter was added.")
        if any(owners[weight] > 1 for weight in host.parameters(recurse=False)):
            raise AdapterError(f"Cannot merge into {place}, whose weight another module shares. Use export().")
        if not all(weight.isfinite().all() for weight in folded_copy(host, own).parameters()):
            raise AdapterError(f"Merging would put NaN or inf into {place}. Load the base in a wider dtype.")
    for fold in folds:
        fold()


def by_host(pairs: Iterable[tuple[PartPlan, Part]]) -> dict[nn.Module, list[tuple[PartPlan, Part]]]:
    found: dict[nn.Module, list[tuple[PartPlan, Part]]] = {}
    for plan, part in pairs:
        found.setdefault(plan.host, []).append((plan, part))
    return found


def folded_copy(
    host: nn.Module, pairs: Iterable[tuple[PartPlan, Part]], least_dtype: torch.dtype | None = None
) -> nn.Module:
    """A copy of the host with these parts in its weights. The host stays as it is."""
    twin = with_own_weights(host, least_dtype)
    for plan, part in pairs:
        replace(plan, host=twin).prepare_fold(part)()
    return twin
