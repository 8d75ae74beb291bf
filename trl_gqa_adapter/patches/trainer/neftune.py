"""Serves `neftune_noise_alpha` with `NEFTuneCallback`, for the length of one call of `Trainer.train`."""

from collections.abc import Iterator
from contextlib import contextmanager

from transformers import Trainer

from trl_gqa_adapter.neftune.callback import NEFTuneCallback, check_alpha
from trl_gqa_adapter.neftune.noise import noises_on


@contextmanager
def serving_neftune(trainer: Trainer) -> Iterator[None]:
    with _callback_in_place_of_the_argument(trainer):
        try:
            yield
        except BaseException:
            for noise in noises_on(trainer.model):  # they are idle by now, but a callback is not told to remove them
                noise.remove()
            raise


@contextmanager
def _callback_in_place_of_the_argument(trainer: Trainer) -> Iterator[None]:
    alpha = getattr(trainer, "neftune_noise_alpha", None)
    if alpha is None:
        yield
        return
    check_alpha("neftune_noise_alpha", alpha)
    callback = NEFTuneCallback(alpha)
    if not any(isinstance(each, NEFTuneCallback) for each in trainer.callback_handler.callbacks):
        trainer.add_callback(callback)
    trainer.neftune_noise_alpha = None
    try:
        yield
    finally:
        trainer.neftune_noise_alpha = alpha
        if callback in trainer.callback_handler.callbacks:
            trainer.remove_callback(callback)
