"""The reference model of a run that goes on from a saved adapter: a frozen copy of that adapter, named "ref".

With no such copy, DPO, KTO and GRPO compare with the bare base. TRL 1.21 uses an adapter of that name by itself.
"""

from collections.abc import Callable

import peft
from torch import nn
from transformers import Trainer

from trl_gqa_adapter.patches.peft.adapters import TRL_REFERENCE
from trl_gqa_adapter.tuner.record import Adapter, record_of


def _continued(model: nn.Module) -> Adapter | None:
    record = record_of(model)
    return next((each for each in record.adapters.values() if each.is_continued), None) if record else None


def add_reference(trainer: Trainer) -> None:
    """A trainer needs a reference if it has a `beta`, which weighs the distance from one."""
    model, adapter = trainer.model, _continued(trainer.model)
    needs_one = getattr(trainer.args, "beta", None) and getattr(trainer, "ref_model", None) is None
    if adapter is None or not needs_one or TRL_REFERENCE in model.peft_config:
        return
    tensors = peft.get_peft_model_state_dict(model, adapter_name=adapter.name, save_embedding_layers=False)
    model.add_adapter(TRL_REFERENCE, model.peft_config[adapter.name])
    peft.set_peft_model_state_dict(model, tensors, adapter_name=TRL_REFERENCE)
    model.base_model.set_trainable(TRL_REFERENCE, False)
    if getattr(trainer, "ref_adapter_name", "") is None:  # TRL 0.26's DPO and KTO
        trainer.model_adapter_name, trainer.ref_adapter_name = adapter.name, TRL_REFERENCE


def point_at_reference(trainer: Trainer) -> None:
    """TRL 0.26's online trainers know no reference adapter, but call a `ref_model` if they have one."""
    if _continued(trainer.model) is None or getattr(trainer, "ref_model", "") is not None:
        return
    from trl.trainer import utils  # only a run of TRL's gets here

    knows_the_name = getattr(trainer, "ref_adapter_name", None) or hasattr(utils, "use_adapter")
    if TRL_REFERENCE in trainer.model.peft_config and not knows_the_name:
        trainer.ref_model = ReferenceModel(trainer)


class ReferenceModel:
    """Runs the trainer's own model with the reference adapter. It has no weights to show, so a use of them raises."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._run(self.trainer.model, args, kwargs)

    def generate(self, *args: object, **kwargs: object) -> object:
        return self._run(self.trainer.model.generate, args, kwargs)

    def _run(self, function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        record = record_of(self.trainer.model)
        assert record is not None
        active, enabled = record.active, record.enabled
        record.switch([TRL_REFERENCE], enabled=True)
        try:
            return function(*args, **kwargs)
        finally:
            record.switch(active, enabled)
