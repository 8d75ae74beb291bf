"""How far an adapter has come, read off its true values however they are sharded."""

from collections.abc import Container
from contextlib import ExitStack
from typing import cast

import torch
from torch import Tensor, nn

from trl_gqa_adapter.models.decoder import unwrapped
from trl_gqa_adapter.models.shards import gathered, is_fsdp1, whole
from trl_gqa_adapter.parts.part import Part
from trl_gqa_adapter.parts.prompt import GATE, PROMPT
from trl_gqa_adapter.parts.scale import SCALE
from trl_gqa_adapter.tuner.record import Record

LOG_KEYS = {GATE: "adapter_gate", SCALE: "adapter_scale"}
WATCHED = (GATE, SCALE, PROMPT)

Values = dict[str, dict[nn.Module, Tensor]]  # by the tensor's name and then by part, since a run can freeze some parts


@torch.no_grad()
def true_values(record: Record, names: Container[str]) -> Values:
    """Those of the running parts that train. Every rank must call this."""
    holders = [part for layer in record.layers.values() for part in layer.active_parts() if _trains(part)]
    found: Values = {}
    with gathered(nn.ModuleList(holders)):
        for holder in holders:
            part = cast(Part, unwrapped(holder))
            with ExitStack() as in_full:
                if is_fsdp1(holder):
                    from torch.distributed.fsdp import FullyShardedDataParallel

                    in_full.enter_context(FullyShardedDataParallel.summon_full_params(holder, writeback=False))
                for index, name in enumerate(part.tensor_names):
                    if name in names and not (value := getattr(part, name)).is_meta:
                        found.setdefault(name, {})[part] = whole(value).flatten().float() * part.step_sizes[index]
    return found


def changes(start: Values, end: Values) -> dict[str, float]:
    """The mean change of the gates and of the scales, by their key in a log. Without a start, it is from zero."""
    differences = {
        name: _joined(
            [value - start.get(name, {}).get(part, value.new_zeros(())).to(value) for part, value in values.items()]
        )
        for name, values in end.items()
    }
    found = {name: differences[name].abs().mean() for name in LOG_KEYS if name in end}
    if GATE in end and PROMPT in end and PROMPT in start:  # behind an open gate, a prompt's change counts as the gate's
        gates, prompts = _joined([*end[GATE].values()]), _joined([*start[PROMPT].values()])
        found[GATE] += gates.abs().mean() * differences[PROMPT].norm() / prompts.norm()
    return {LOG_KEYS[name]: change.item() for name, change in found.items()}


def _joined(values: list[Tensor]) -> Tensor:
    return torch.cat([each.to(values[0].device) for each in values]).cpu()


def _trains(part: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in part.parameters())
