"""How far an adapter has come from zero: the mean size of its true gates and scales, however they are sharded."""

from collections import defaultdict
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from trl_gqa_adapter.models.decoder import unwrapped
from trl_gqa_adapter.models.shards import gathered, is_fsdp1, whole
from trl_gqa_adapter.tuner.prompt import GATE
from trl_gqa_adapter.tuner.record import Record
from trl_gqa_adapter.tuner.scale import SCALE

LOG_KEYS = {GATE: "adapter_gate", SCALE: "adapter_scale"}


@torch.no_grad()
def gates_and_scales(record: Record) -> dict[str, Tensor]:
    """Those of the running parts that train, by their key in a log. Every rank must call this."""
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
                    if name in LOG_KEYS and not (value := getattr(part, name)).is_meta:
                        found[LOG_KEYS[name]].append(whole(value).flatten().float() * part.scales[index])
    return {key: torch.cat([each.to(values[0].device) for each in values]).cpu() for key, values in found.items()}


def _trains(part: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in part.parameters())
