"""The wrapper of `Trainer.train` that serves `neftune_noise_alpha` with our callback."""

from collections.abc import Callable
from typing import Any

from trl_gqa_adapter.neftune.callback import NEFTuneCallback, check_alpha


def train(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    alpha = getattr(trainer, "neftune_noise_alpha", None)
    if alpha is None:
        return original(trainer, *args, **kwargs)
    check_alpha("neftune_noise_alpha", alpha)
    callback = NEFTuneCallback(alpha)
    if not any(isinstance(each, NEFTuneCallback) for each in trainer.callback_handler.callbacks):
        trainer.add_callback(callback)
    trainer.neftune_noise_alpha = None
    try:
        return original(trainer, *args, **kwargs)
    finally:
        trainer.neftune_noise_alpha = alpha
        if callback in trainer.callback_handler.callbacks:
            trainer.remove_callback(callback)
