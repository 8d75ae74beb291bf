"""What is patched in torch, and why."""

from typing import TYPE_CHECKING

from trl_gqa_adapter.patches.table import Patch, later, method

if TYPE_CHECKING:
    from . import fsdp
else:
    (fsdp,) = later(__name__, "fsdp")

PATCHES = [
    Patch(
        "torch.fsdp1",
        "FSDP1 cannot flatten an adapter's fp32, trainable tensors together with a frozen or 16-bit layer",
        ["torch.distributed.fsdp.fully_sharded_data_parallel"],
        [method("FullyShardedDataParallel.__init__", lambda: fsdp.init)],
    ),
]
