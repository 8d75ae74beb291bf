"""Shows in a Trainer's logs whether an adapter learns, and says so at the end if it has not."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from transformers import Trainer

from trl_gqa_adapter.patches.call import Call
from trl_gqa_adapter.tuner.progress import LOG_KEYS, WATCHED, changes, true_values
from trl_gqa_adapter.tuner.record import record_of

# A mean change below these has moved the loss by a few percent at most. docs/from-lora.md has healthy sizes.
HARDLY_MOVED = {"adapter_gate": 5e-3, "adapter_scale": 5e-4}
SUPERVISED = {("transformers", "Trainer"), ("trl", "SFTTrainer")}
RATE_FOR_OUR_CONFIGS, RATE_FOR_A_PLAIN_PROMPT = 1e-3, 1e-2


def log(call: Call, trainer: Trainer, logs: dict[str, float]) -> None:
    is_logging_step = "loss" in logs and "learning_rate" in logs  # which every rank reaches
    if is_logging_step and (record := record_of(trainer.model)) is not None:
        logs.update(changes({}, true_values(record, LOG_KEYS)))
    call()


@contextmanager
def advising_at_the_end(trainer: Trainer, is_resumed: bool) -> Iterator[None]:
    """A resumed run is judged as a whole, from an adapter of zeros."""
    is_supervised, first = _is_supervised(trainer), None if is_resumed else record_of(trainer.model)
    start = true_values(first, WATCHED) if is_supervised and first is not None else {}
    yield
    if not is_supervised or (record := record_of(trainer.model)) is None:
        return
    moved = changes(start, true_values(record, WATCHED))
    if moved and all(size < HARDLY_MOVED[key] for key, size in moved.items()) and trainer.is_world_process_zero():
        is_plain = all(adapter.plan.is_plain for adapter in record.running_adapters())
        rate, usual = trainer.args.learning_rate, RATE_FOR_A_PLAIN_PROMPT if is_plain else RATE_FOR_OUR_CONFIGS
        sizes = " and ".join(f"{key} changed by {size:.1e}" for key, size in moved.items())
        advice = f"Try learning_rate={usual:g}" if rate < usual else f"Try more steps, or learning_rate={2 * rate:g}"
        try:
            warnings.warn(f"The adapter has hardly moved: at learning_rate={rate:g}, {sizes}. {advice}.", stacklevel=2)
        except UserWarning as notice:  # under `-W error`, it would end the script before the adapter is saved
            logging.getLogger(__name__).warning("%s", notice)


def _is_supervised(trainer: Trainer) -> bool:
    """Whether the loss is known to be the usual one. DPO and RL need far lower rates, and rightly move little."""
    owners = (
        next(cls for cls in type(trainer).__mro__ if name in vars(cls)) for name in ("compute_loss", "training_step")
    )
    is_usual = all((cls.__module__.partition(".")[0], cls.__name__) in SUPERVISED for cls in owners)
    return is_usual and getattr(trainer, "compute_loss_func", None) is None
