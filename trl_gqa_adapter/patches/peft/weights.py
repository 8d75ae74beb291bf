"""Wrappers of what reads an adapter's tensors out of a model, writes them into one, and saves them."""

from collections.abc import Mapping

from peft import PeftModel
from torch import Tensor, nn
from torch.nn.modules.module import _IncompatibleKeys
from transformers import PreTrainedModel

from trl_gqa_adapter.compat import uncompiled
from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.models.shards import from_first_rank
from trl_gqa_adapter.patches.call import Call
from trl_gqa_adapter.stacking.training import check_training_can_be_saved
from trl_gqa_adapter.storage.keys import PEFT_PREFIX, is_of_a_part
from trl_gqa_adapter.storage.loading import Saved, load_adapter
from trl_gqa_adapter.storage.model_card import amend_card
from trl_gqa_adapter.storage.saving import adapter_folders, has_own_adapters, saving_adapters
from trl_gqa_adapter.storage.state_dicts import base_embeddings, saved_tensors
from trl_gqa_adapter.tuner.config import is_prompt_config
from trl_gqa_adapter.tuner.extra_modules import without_own_saving
from trl_gqa_adapter.tuner.peft_tuner import tuner_of
from trl_gqa_adapter.tuner.record import Adapter, record_of


def get_state_dict(
    call: Call,
    model: nn.Module,
    state_dict: Mapping[str, Tensor] | None = None,
    adapter_name: str = "default",
    unwrap_compiled: bool = False,
) -> object:
    model = uncompiled(model) if unwrap_compiled else model
    if (adapter := _own_adapter(model, adapter_name)) is None:
        return call()
    state_dict = model.state_dict() if state_dict is None else state_dict
    if model is uncompiled(model):  # Trainer takes the state dict from the compiled model, and saves the inner one
        state_dict = {key.removeprefix("_orig_mod."): tensor for key, tensor in state_dict.items()}
    saved = saved_tensors(model, adapter, state_dict)
    without_parts = {key: tensor for key, tensor in state_dict.items() if not is_of_a_part(key)}
    with without_own_saving(adapter.extras):
        return {**base_embeddings(model, call(state_dict=without_parts)), **saved}


def set_state_dict(
    call: Call,
    model: nn.Module,
    peft_model_state_dict: Mapping[str, Tensor],
    adapter_name: str = "default",
    ignore_mismatched_sizes: bool = False,
) -> object:
    tensors = peft_model_state_dict
    if (adapter := _own_adapter(model, adapter_name)) is not None:
        saved = Saved(tensors=from_first_rank(adapter.parameters(), tensors))
        load_adapter(model, adapter_name, saved, skips_other_sizes=ignore_mismatched_sizes)
        return _IncompatibleKeys([], [])
    if any(key.startswith(2 * PEFT_PREFIX) for key in tensors) and record_of(model) is not None:
        # Saved from a PeftModel inside a PeftModel. Over our adapters, a LoRA is stacked on the inner model instead.
        return call(peft_model_state_dict={key.removeprefix(PEFT_PREFIX): value for key, value in tensors.items()})
    return call()


def _own_adapter(model: nn.Module, name: str) -> Adapter | None:
    """The adapter of ours that the model's config of this name stands for. Two stages may share a name."""
    config, record = getattr(model, "peft_config", {}).get(name), record_of(model)
    if record is None or config is None:
        return None
    if is_prompt_config(config) and not record.is_covered:
        return record.adapter(name)
    if is_prompt_config(config) or (record.pinned.extras and not record.is_covered):
        raise AdapterError(f"Another adapter has been stacked on {name!r}. Call unload() on that one first.")
    return None


def save_peft_model(
    call: Call,
    model: PeftModel,
    save_directory: str,
    safe_serialization: bool = True,
    selected_adapters: list[str] | None = None,
    save_embedding_layers: object = "auto",
    is_main_process: bool = True,
) -> object:
    if (tuner := tuner_of(model)) is not None:
        tuner.own_record()
    check_training_can_be_saved(model)
    if not has_own_adapters(model):
        return call()
    folders = adapter_folders(model, save_directory)
    selected = {name: folders[name] for name in folders if selected_adapters is None or name in selected_adapters}
    with saving_adapters(model, selected, is_main_process):
        return call()


def save_plain_model(call: Call, model: PreTrainedModel, save_directory: str, is_main_process: bool = True) -> object:
    if (record := record_of(model)) is not None and record.is_covered:
        raise AdapterError(
            "This model runs an adaption prompt that another adapter was stacked on. A prompt cannot be merged, so the "
            "saved model would load without it. Save the upper adapter from its PeftModel, and before merging it."
        )
    folders = adapter_folders(model, save_directory) if has_own_adapters(model) else {}
    with saving_adapters(model, folders, is_main_process):
        return call()


def write_model_card(call: Call, model: PeftModel, output_dir: str) -> None:
    call()
    amend_card(model, output_dir, None)
