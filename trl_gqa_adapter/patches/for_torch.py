"""What is patched in torch, and why."""

from collections.abc import Iterator
from types import ModuleType

from trl_gqa_adapter import integrations as wrappers
from trl_gqa_adapter.patches.edits import Edit, Patch, WrapAttribute, require


def give_parts_own_units(module: ModuleType) -> Iterator[Edit]:
    yield WrapAttribute(require(module, "FullyShardedDataParallel"), "__init__", lambda: wrappers.torch_fsdp.init)


PATCHES = [
    Patch(
        "torch.fsdp1",
        "FSDP1 cannot flatten an adapter's fp32, trainable tensors together with a frozen or 16-bit layer",
        ["torch.distributed.fsdp.fully_sharded_data_parallel"],
        give_parts_own_units,
    ),
]
