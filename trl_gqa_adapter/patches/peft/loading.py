"""Wrappers of PEFT's loaders. Each says how to build the adapter, and leaves the rest to `storage.loading`."""

from collections.abc import Mapping
from contextlib import ExitStack

import peft
from peft import PeftModel
from torch import Tensor, nn
from torch.nn.modules.module import _IncompatibleKeys

from trl_gqa_adapter.models.history import note_load
from trl_gqa_adapter.models.locations import Location
from trl_gqa_adapter.patches.call import Call
from trl_gqa_adapter.storage.checks import check_tensors
from trl_gqa_adapter.storage.loading import Saved, check_stack, load_adapter, read_own_config
from trl_gqa_adapter.storage.tensor_file import read_tensors
from trl_gqa_adapter.tuner.config import PeftConfig, is_prompt_config
from trl_gqa_adapter.tuner.peft_tuner import check_has_no_prompts, tuner_of
from trl_gqa_adapter.tuner.plan import Plan, make_plan
from trl_gqa_adapter.tuner.stock import runs_on_stock_peft


def from_pretrained(
    call: Call,
    cls: type[PeftModel] | None,
    model: nn.Module,
    model_id: str,
    adapter_name: str = "default",
    is_trainable: bool | None = None,
    config: PeftConfig | None = None,
    autocast_adapter_dtype: bool = True,
) -> PeftModel:
    location = Location.of_call(model_id, call.kwargs)
    config = config or read_own_config(location)
    if not is_prompt_config(config) or runs_on_stock_peft(model):
        check_stack(model, config)
        return call()
    check_has_no_prompts(model)
    tensors = read_tensors(location)
    if _needs_a_new_layout(model, tensors, call.kwargs):
        check_tensors(model, make_plan(model, config), tensors, _skips_other_sizes(call))
        return _settled(call(), adapter_name, is_trainable)
    built = []

    def build(plan: Plan, if_it_fails: ExitStack) -> None:
        plan.config.inference_mode = not is_trainable
        for_the_task = peft.MODEL_TYPE_TO_PEFT_MODEL_MAPPING.get(plan.config.task_type, cls or PeftModel)
        built.append(for_the_task(model, plan.as_argument(), adapter_name))
        if_it_fails.callback(built[0].unload)
        built[0].base_model._cast_adapter_dtype(adapter_name, autocast_adapter_dtype)

    load_adapter(model, adapter_name, Saved(location, config, tensors), build, _skips_other_sizes(call))
    return _settled(built[0] if is_trainable else built[0].eval(), adapter_name, is_trainable)


def auto_from_pretrained(
    call: Call,
    cls: type | None,
    pretrained_model_name_or_path: str,
    adapter_name: str = "default",
    is_trainable: bool | None = None,
) -> PeftModel:
    """The Auto classes pass `is_trainable=False` on, even if their caller did not."""
    return _settled(call(), adapter_name, is_trainable)


def into_peft_model(
    call: Call,
    model: PeftModel,
    model_id: str,
    adapter_name: str,
    is_trainable: bool | None = None,
    torch_device: object = None,
    autocast_adapter_dtype: bool = True,
) -> object:
    """`PeftModel.load_adapter`, for a new name or for one that the model has."""
    location, is_new = Location.of_call(model_id, call.kwargs), adapter_name not in model.peft_config
    config = read_own_config(location)
    is_ours = tuner_of(model) is not None and (is_prompt_config(config) or not is_new)
    tensors = read_tensors(location) if is_ours else {}
    if not is_ours or (len(model.peft_config) == 1 and not is_new and _needs_a_new_layout(model, tensors, call.kwargs)):
        check_stack(model, config)
        result = call()
        note_load(model, model.peft_config[adapter_name], location)
        return result

    def build(plan: Plan, if_it_fails: ExitStack) -> None:
        plan.config.inference_mode = not is_trainable
        model.add_adapter(adapter_name, plan.as_argument())
        if_it_fails.callback(model.delete_adapter, adapter_name)
        model.base_model._cast_adapter_dtype(adapter_name, autocast_adapter_dtype)

    saved = Saved(location, config, tensors)
    load_adapter(model, adapter_name, saved, build if is_new else None, _skips_other_sizes(call))
    if is_new:
        _settled(model, adapter_name, is_trainable)
    if not is_trainable:
        model.eval()
    return _IncompatibleKeys([], [])


def _needs_a_new_layout(model: nn.Module, tensors: Mapping[str, Tensor], options: Mapping[str, object]) -> bool:
    """PEFT's own loader brings an offloaded model back, fills it, and offloads it again. Parts do not need that."""
    devices = set((getattr(model, "hf_device_map", None) or {}).values())
    is_offloaded = "disk" in devices or ("cpu" in devices and len(devices) > 1)
    has_other_weights = any(".adaption_" not in key for key in tensors)
    return is_offloaded and bool(has_other_weights or options.get("device_map") or options.get("max_memory"))


def _skips_other_sizes(call: Call) -> bool:
    return bool(call.kwargs.get("ignore_mismatched_sizes"))


def _settled(model: PeftModel, adapter_name: str, is_trainable: bool | None) -> PeftModel:
    if (tuner := tuner_of(model)) is not None:
        tuner.set_trainable(adapter_name, is_trainable)
    return model
