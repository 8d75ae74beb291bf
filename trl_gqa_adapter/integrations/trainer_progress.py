"""Wrappers that show in a Trainer's logs whether an adapter learns, and say so at the end if it has not."""

import logging
import warnings
from collections.abc import Callable
from typing import Any

from trl_gqa_adapter.compat import named_arguments
from trl_gqa_adapter.tuner.progress import LOG_KEYS, WATCHED, changes, true_values
from trl_gqa_adapter.tuner.record import record_of

# A mean change below these has moved the loss by a few percent at most. docs/from-lora.md has healthy sizes.
HARDLY_MOVED = {"adapter_gate": 5e-3, "adapter_scale": 5e-4}
SUPERVISED = {("transformers", "Trainer"), ("trl", "SFTTrainer")}
RATE_FOR_OUR_CONFIGS, RATE_FOR_A_PLAIN_PROMPT = 1e-3, 1e-2


def log(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    logs = named_arguments(["logs"], args, kwargs).get("logs", {})
    is_logging_step = "loss" in logs and "learning_rate" in logs  # which every rank reaches
    if is_logging_step and (record := record_of(trainer.model)) is not None:
        logs.update(changes({}, true_values(record, LOG_KEYS)))
    original(trainer, *args, **kwargs)


def train(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_supervised(trainer):
        return original(trainer, *args, **kwargs)
    is_resumed = named_arguments(["resume_from_checkpoint"], args, kwargs).get("resume_from_checkpoint")
    first = None if is_resumed else record_of(trainer.model)
    start = {} if first is None else true_values(first, WATCHED)
    result = original(trainer, *args, **kwargs)
    if (record := record_of(trainer.model)) is None:
        return result
    moved = changes(start, true_values(record, WATCHED))
    if moved and all(size < HARDLY_MOVED[key] for key, size in moved.items()) and trainer.is_world_process_zero():
        is_plain = all(record.adapters[name].plan.is_plain for name in record.active if name in record.adapters)
        rate, usual = trainer.args.learning_rate, RATE_FOR_A_PLAIN_PROMPT if is_plain else RATE_FOR_OUR_CONFIGS
        sizes = " and ".join(f"{key} changed by {size:.1e}" for key, size in moved.items())
        advice = f"Try learning_rate={usual:g}" if rate < usual else f"Try more steps, or learning_rate={2 * rate:g}"
        try:
            warnings.warn(f"The adapter has hardly moved: at learning_rate={rate:g}, {sizes}. {advice}.", stacklevel=3)
        except UserWarning as notice:  # under `-W error`, it would end the script before the adapter is saved
            logging.getLogger(__name__).warning("%s", notice)
    return result


def _is_supervised(trainer: object) -> bool:
    """Whether the loss is known to be the usual one. DPO and RL need far lower rates, and rightly move little."""
    owners = (
        next(cls for cls in type(trainer).__mro__ if name in vars(cls)) for name in ("compute_loss", "training_step")
    )
    is_usual = all((cls.__module__.partition(".")[0], cls.__name__) in SUPERVISED for cls in owners)
    return is_usual and getattr(trainer, "compute_loss_func", None) is None
