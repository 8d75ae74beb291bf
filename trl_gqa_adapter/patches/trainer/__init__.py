"""What is patched in transformers' Trainer, and why. Every TRL trainer inherits it."""

from typing import TYPE_CHECKING

from trl_gqa_adapter.patches.table import Patch, later, method

if TYPE_CHECKING:
    from . import checkpoints, progress, run
else:
    checkpoints, progress, run = later(__name__, "checkpoints progress run")

PATCHES = [
    Patch(
        "transformers.trainer_precision",
        "TRL casts a quantized model's adapter to bf16, where it hardly moves",
        ["transformers.trainer"],
        [method("Trainer.__init__", lambda: run.init)],
    ),
    Patch(
        "transformers.train_and_neftune",
        "Trainer saves one method only, and neftune_noise_alpha scales noise by the batch's length, reaches rollouts "
        "and doubles after a crash",
        ["transformers.trainer"],
        [method("Trainer.train", lambda: run.train), method("Trainer.evaluate", lambda: run.evaluate)],
    ),
    Patch(
        "transformers.trainer_checkpoints",
        "with several adapters, Trainer restores only some of them, or the wrong one, and no step sizes",
        ["transformers.trainer"],
        [
            method("Trainer._load_from_checkpoint", lambda: checkpoints.load_checkpoint),
            method("Trainer._load_best_model", lambda: checkpoints.load_best_model),
            method("Trainer._save_optimizer_and_scheduler", lambda: checkpoints.save_optimizer, optional=True),
            method("deepspeed_load_checkpoint", lambda: checkpoints.load_deepspeed_checkpoint),
        ],
    ),
    Patch(
        "transformers.trainer_progress",
        "nothing shows whether an adapter that starts at zero has begun to learn",
        ["transformers.trainer"],
        [method("Trainer.log", lambda: progress.log)],
    ),
]
