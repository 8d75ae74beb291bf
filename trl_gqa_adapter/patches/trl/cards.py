"""The wrapper of each trainer's `create_model_card`."""

from transformers import Trainer

from trl_gqa_adapter.patches.call import Call
from trl_gqa_adapter.storage.model_card import amend_card
from trl_gqa_adapter.tuner.record import record_of


def create_model_card(call: Call, trainer: Trainer) -> object:
    result = call()
    if record_of(trainer.model) is not None and trainer.is_world_process_zero():
        amend_card(trainer.accelerator.unwrap_model(trainer.model), trainer.args.output_dir, trainer.hub_model_id)
    return result
