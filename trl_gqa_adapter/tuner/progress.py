"""How far an adapter has come, read off its true values however they are sharded."""

from collections import defaultdict
from collections.abc import Container
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from trl_gqa_adapter.models.decoder import unwrapped
from trl_gqa_adapter.models.shards import gathered, is_fsdp1, whole
from trl_gqa_adapter.tuner.prompt import GATE, PROMPT
from trl_gqa_adapter.tuner.record import Record
from trl_gqa_adapter.tuner.scale import SCALE

LOG_KEYS = {GATE: "adapter_gate", SCALE: "adapter_scale"}
WATCHED = (GATE, SCALE, PROMPT)


@torch.no_grad()
def true_values(record: Record, names: Container[str]) -> dict[str, Tensor]:
    """For each of these tensor names, all values of the running parts that train. Every rank must call this."""
    holders: list[Any] = [part for layer in record.layers.values() for part in layer.active_parts() if _trains(part)]
    found = defaultdict(list)
    with gathered(nn.ModuleList(holders)):
        for holder in holders:
            part: Any = unwrapped(holder)
            with ExitStack() as in_full:
                if is_fsdp1(holder):
                    from torch.distributed.fsdp import FullyShardedDataParallel

                    in_full.enter_context(FullyShardedDataParallel.summon_full_params(holder, writeback=False))
                for index, name in enumerate(part.tensor_names):
                    if name in names and not (value := getattr(part, name)).is_meta:
                        found[name].append(whole(value).flatten().float() * part.scales[index])
    return {key: torch.cat([each.to(values[0].device) for each in values]).cpu() for key, values in found.items()}


def changes(start: dict[str, Tensor], end: dict[str, Tensor]) -> dict[str, float]:
    """The mean change of the gates and of the scales, by their key in a log. Without a start, it is from zero."""
    found = {name: (end[name] - start.get(name, 0)).abs().mean() for name in LOG_KEYS if name in end}
    if PROMPT in start:  # behind an open gate, a change of the prompt counts as much as one of the gate
        found[GATE] += end[GATE].abs().mean() * (end[PROMPT] - start[PROMPT]).norm() / start[PROMPT].norm()
    return {LOG_KEYS[name]: change.item() for name, change in found.items()}


def _trains(part: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in part.parameters())
