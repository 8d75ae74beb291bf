"""Wrappers of making a Trainer, and of its run."""

from transformers import Trainer

from trl_gqa_adapter.compat import uncompiled
from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.models import history
from trl_gqa_adapter.models.shards import is_sharded
from trl_gqa_adapter.patches.call import Call
from trl_gqa_adapter.patches.trainer.neftune import serving_neftune
from trl_gqa_adapter.patches.trainer.progress import advising_at_the_end
from trl_gqa_adapter.patches.transformers.exported import check_can_be_saved
from trl_gqa_adapter.patches.trl.reference import add_reference, point_at_reference
from trl_gqa_adapter.stacking.stages import active_configs
from trl_gqa_adapter.stacking.training import check_training_can_be_saved
from trl_gqa_adapter.storage.fingerprint import digests_of
from trl_gqa_adapter.storage.saving import has_own_adapters
from trl_gqa_adapter.tuner.record import record_of, records_in


def init(call: Call, trainer: Trainer) -> None:
    call()
    _restore_full_precision(trainer)
    add_reference(trainer)
    note_trainers_tokenizer(trainer, replaces=False)  # this Trainer may only evaluate
    _note_weights(trainer)


def train(call: Call, trainer: Trainer, resume_from_checkpoint: object = None) -> object:
    model = uncompiled(trainer.model)
    if (record := record_of(model)) is not None:
        check_training_can_be_saved(model)
        if record.is_in_place and len(record.active) > 1:
            raise AdapterError(f"transformers can save only one active adapter, and {record.active} are active.")
        _restore_full_precision(trainer)  # bf16_full_eval casts the model for good, and older TRL does after __init__
    check_can_be_saved(model)
    point_at_reference(trainer)
    note_trainers_tokenizer(trainer)
    _note_weights(trainer)
    with serving_neftune(trainer), advising_at_the_end(trainer, bool(resume_from_checkpoint)):
        result = call()
    note_trainers_tokenizer(trainer)  # model_init makes another model
    return result


def evaluate(call: Call, trainer: Trainer) -> object:
    point_at_reference(trainer)
    return call()


def note_trainers_tokenizer(trainer: Trainer, replaces: bool = True) -> None:
    """The one that the Trainer would save."""
    held = (
        *map(vars(trainer).get, ("processing_class", "tokenizer")),
        getattr(trainer.data_collator, "tokenizer", None),
    )
    tokenizer = next((each for each in held if hasattr(each, "save_pretrained")), None)
    for config in () if tokenizer is None else active_configs(trainer.model).values():
        if replaces or history.tokenizer_of(trainer.model, config) is None:
            history.note_tokenizer(trainer.model, config, tokenizer)


def _note_weights(trainer: Trainer) -> None:
    """A save cannot read them once they are sharded."""
    model = uncompiled(trainer.model)
    if (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled) and has_own_adapters(model) and not is_sharded(model):
        history.note_digests(model, digests_of(history.bare_model(model)))


def _restore_full_precision(trainer: Trainer) -> None:
    if not trainer.is_deepspeed_enabled:  # it keeps fp32 copies of its own, and ZeRO-3 wants one dtype throughout
        adapters = (adapter for record in records_in(trainer.model) for adapter in record.adapters.values())
        for part in (part for adapter in adapters for part in adapter.parts):
            part.restore_full_precision()
