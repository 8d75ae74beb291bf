"""Tensors that are spread over ranks: FSDP2's DTensors, FSDP1's ShardedTensors and ZeRO-3's parameters.

They are told by their attributes, since importing torch's classes is slow and the oldest torch lacks some.
"""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn


def is_dtensor(tensor: object) -> bool:
    return hasattr(tensor, "device_mesh")


def is_fsdp1(module: object) -> bool:
    return isinstance(module, nn.Module) and "_fsdp_wrapped_module" in module._modules


def is_sharded_tensor(tensor: object) -> bool:
    return hasattr(tensor, "local_shards")


def is_sharded(model: nn.Module) -> bool:
    is_partitioned = any(is_dtensor(parameter) or hasattr(parameter, "ds_id") for parameter in model.parameters())
    return is_partitioned or any(map(is_fsdp1, model.modules()))


def is_left_out_by_fsdp1(model: Any) -> bool:
    """Whether FSDP1 is set to give the state dict's tensors to the first rank alone, and this is another."""
    settings = model.get_state_dict_type(model).state_dict_config if is_fsdp1(model) else None
    return getattr(settings, "rank0_only", False) and model.rank != 0


def whole(tensor: Any) -> Tensor:
    """Every rank must call this for a DTensor."""
    found: Tensor = tensor.full_tensor() if is_dtensor(tensor) else tensor
    return found


def times(tensor: Any, factor: float) -> Tensor:
    """In fp32 at least, where a power of two cannot take a 16-bit value out of range."""
    if not is_sharded_tensor(tensor):
        product: Tensor = tensor.to(torch.promote_types(tensor.dtype, torch.float32)) * factor
        return product
    sharded = tensor.clone()  # a ShardedTensor has no arithmetic of its own
    for shard in sharded.local_shards():
        shard.tensor.mul_(factor)
    product = sharded
    return product


def laid_out_as(target: Any, tensor: Tensor) -> Tensor:
    if not is_dtensor(target) or is_dtensor(tensor):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor.to(target.device, target.dtype), target.device_mesh, target.placements)


def replicated_beside(parameters: Iterable[Any], tensor: Tensor) -> Tensor:
    """The tensor as a DTensor if these are, or else as it is."""
    for mesh in (parameter.device_mesh for parameter in parameters if is_dtensor(parameter)):
        from torch.distributed.tensor import DTensor

        return DTensor.from_local(tensor, mesh)
    return tensor


def from_first_rank(parameters: Iterable[Any], tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """What to load into these parameters. Under FSDP2, accelerate up to 1.12 hands the other ranks nothing."""
    mesh = next((parameter.device_mesh for parameter in parameters if is_dtensor(parameter)), None)
    if mesh is None or any(map(is_dtensor, tensors.values())):
        return tensors
    box = [{key: tensor.cpu() for key, tensor in tensors.items()}]
    for group in mesh.get_all_groups():
        torch.distributed.broadcast_object_list(box, torch.distributed.get_global_rank(group, 0), group)
    return box[0]


def state_on_every_rank(model: nn.Module) -> dict[str, Any]:
    """For its keys, shapes and dtypes. FSDP1 may be set to gather everything, and for the first rank alone."""
    if not is_fsdp1(model):
        return model.state_dict(keep_vars=True)
    from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

    with FullyShardedDataParallel.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
        return model.state_dict()


def gathered(module: nn.Module) -> AbstractContextManager[object]:
    """Undoes ZeRO-3's partitioning for a moment. PEFT has a helper for this only from 0.9."""
    if not any(hasattr(parameter, "ds_id") for parameter in module.parameters()):
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(list(module.parameters()))
