"""Lengths under context or sequence parallelism, where each rank holds a slice of every row."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trl_gqa_adapter.neftune.lengths import example_lengths
from trl_gqa_adapter.neftune.lookups import Measure

Join = Callable[[Tensor], Tensor]  # from this rank's slice of (rows, tokens) to whole rows, on every rank


def measure_for(parallelism: Any) -> Measure:
    """`parallelism` is accelerate's ParallelismConfig, or None."""
    context_ranks, sequence_ranks = (getattr(parallelism, name, None) or 1 for name in ("cp_size", "sp_size"))
    if context_ranks * sequence_ranks == 1:
        return example_lengths

    def measure(ids: Tensor, inputs: Mapping[str, Any]) -> Tensor | None:
        join = _context_join(parallelism) if context_ranks > 1 else _sequence_join()
        if join is not None:
            return whole_lengths(ids, inputs, join)
        # With no group to ask, the slices are taken to be alike. Their positions jump, but only forwards.
        found = example_lengths(ids, inputs)
        return None if found is None else found * context_ranks * sequence_ranks

    return measure


def whole_lengths(ids: Tensor, inputs: Mapping[str, Any], join: Join) -> Tensor | None:
    rows, tokens = ids.shape
    sliced = {name: value for name, value in inputs.items() if isinstance(value, Tensor) and value.dim() == 2}
    whole = {name: join(value.to(ids.device).long().expand(rows, -1)) for name, value in sliced.items()}
    lengths = example_lengths(join(ids), {**inputs, **whole})
    # A slice need not be one piece: torch deals out chunks from both ends, to balance the work.
    owners = join(torch.full_like(ids[:1], dist.get_rank()))[0]
    columns = join(torch.arange(tokens, device=ids.device)[None])[0]
    own = torch.where(owners == dist.get_rank(), columns, tokens).argsort()[:tokens]
    return None if lengths is None else lengths[:, own]


def _context_join(parallelism: Any) -> Join | None:
    if getattr(parallelism, "device_mesh", None) is None:
        return None
    from torch.distributed.tensor.experimental._attention import context_parallel_unshard

    return lambda part: context_parallel_unshard(parallelism.device_mesh["cp"], [part], [1])[0]


def _sequence_join() -> Join | None:
    if not dist.is_initialized():
        return None
    from deepspeed.utils import groups  # accelerate's only backend for this

    return lambda part: join_in_rank_order(part, groups._get_sequence_parallel_group())


def join_in_rank_order(part: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    parts = [torch.empty_like(part, memory_format=torch.contiguous_format) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, part.contiguous(), group)
    return torch.cat(parts, -1)
