"""Adaption prompts on a plain transformers model, where they take turns with adapters of other methods."""

from transformers import PreTrainedModel

from trl_gqa_adapter.errors import AdapterError, installed_version
from trl_gqa_adapter.tuner import extra_modules
from trl_gqa_adapter.tuner.extra_modules import adapter_parameters, keeping_requires_grad
from trl_gqa_adapter.tuner.plan import Plan
from trl_gqa_adapter.tuner.record import Record, check_name, record_of


def check_can_add(model: PreTrainedModel, plan: Plan, name: str) -> None:
    record = record_of(model)
    if record is not None and not record.is_in_place:
        raise AdapterError("This model already has an adaption prompt inside a PeftModel. Add adapters through that.")
    check_name(name, list(getattr(model, "peft_config", ())))
    if (plan.config.modules_to_save or plan.config.trainable_token_indices) and not extra_modules.CAN_WRAP_ANY_MODEL:
        raise AdapterError(
            f"On peft {installed_version('peft')}, a classifier's head, modules_to_save and trainable_token_indices "
            "need get_peft_model or PeftModel.from_pretrained."
        )


def add_in_place(model: PreTrainedModel, record: Record, plan: Plan, name: str, stays_active: list[str]) -> None:
    """Add an adapter, and switch to it from all others but those in `stays_active`."""
    record.add_with_extras(model, name, plan)
    model.peft_config = {**getattr(model, "peft_config", {}), name: plan.config}
    activate(model, record, [name, *stays_active])
    train_only(model, record, [] if plan.config.inference_mode else [name])


def delete_in_place(model: PreTrainedModel, record: Record, name: str) -> None:
    record.delete(model, name)
    del model.peft_config[name]
    if not record.adapters:
        record.remove(model)
    if not model.peft_config:
        del model.peft_config
        model._hf_peft_config_loaded = False


def activate(model: PreTrainedModel, record: Record, names: list[str], enabled: bool | None = None) -> None:
    """Switch every adapter of the model, whatever its method, and leave what trains as it is."""
    enabled = record.enabled if enabled is None else enabled
    with keeping_requires_grad(model):
        for layer in extra_modules.other_methods_layers(model):
            layer.set_adapter(list(names))
            layer.enable_adapters(enabled)
        for extra in extra_modules.extras_in(model):
            extra_modules.point_at(extra, names, enabled)
    record.switch(names, enabled)


def train_only(model: PreTrainedModel, record: Record, names: list[str]) -> None:
    for layer in extra_modules.other_methods_layers(model):
        active = layer.active_adapters
        layer.set_adapter(list(names))  # only the layer knows which of its tensors train
        with keeping_requires_grad(layer):
            layer.set_adapter(active)
    for holder in (*record.layers.values(), *extra_modules.extras_in(model)):
        for name in model.peft_config:
            for parameter in adapter_parameters(holder, name):
                parameter.requires_grad_(name in names)
