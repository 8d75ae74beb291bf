"""Wrappers that let transformers load an exported model with its prompts. They must not import peft."""

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from trl_gqa_adapter import patch_state
from trl_gqa_adapter.compat import can_name_weights_in_config
from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.models.locations import Location
from trl_gqa_adapter.patches.call import Call
from trl_gqa_adapter.storage import exported


def get_config_dict(call: Call, cls: type | None, pretrained_model_name_or_path: object) -> object:
    fields, rest = call()
    if not exported.is_disguised(fields):
        return fields, rest
    fields = exported.without_disguise(fields)
    if patch_state.patched:  # under vLLM's plugin alone, transformers must go on finding no weights
        if not can_name_weights_in_config():
            raise AdapterError("An exported model with prompts needs transformers 4.57 or later. Load the adapter.")
        folder = Location.of_call(str(pretrained_model_name_or_path).removesuffix("config.json"), call.kwargs)
        if (file := folder.file(exported.PROMPTS_FILE)) is None:
            raise AdapterError(f"{folder} is an exported model with prompts, but has no {exported.PROMPTS_FILE}.")
        weights = f"{exported.WEIGHTS_STEM}.safetensors.index.json"
        for each in filter(None, [fields.get("text_config"), fields]):  # a text model's class reads its half alone
            each.update({exported.KEY: {**fields[exported.KEY], "file": str(file)}, "transformers_weights": weights})
    return fields, rest


def from_pretrained(call: Call, cls: type | None, pretrained_model_name_or_path: object = None) -> object:
    result = call()
    model = result[0] if isinstance(result, tuple) else result
    # Only now: reading any model's config comes through this module, and must not load the modeling code.
    from trl_gqa_adapter.attention import fixed_prompts
    from trl_gqa_adapter.models.decoder import check_not_tensor_parallel, find_supported_decoder
    from trl_gqa_adapter.models.history import note_base_options

    if str(pretrained_model_name_or_path) == str(model.name_or_path):  # and not an adapter's folder
        note_base_options(model, call.kwargs)
    if (block := exported.block_of(model.config)) is not None:
        check_not_tensor_parallel(model)
        try:
            tensors = load_file(block["file"])
        except SafetensorError as error:
            raise AdapterError(f"{block['file']} is truncated or corrupt: {error}") from error
        fixed_prompts.attach(model, find_supported_decoder(model), exported.read_prompts(block, tensors.items()))
    return result


def save_pretrained(call: Call, model: nn.Module) -> object:
    check_can_be_saved(model)
    return call()


def check_can_be_saved(model: nn.Module) -> None:
    if exported.block_of(getattr(model, "config", None)) is None:
        return
    if not (model._hf_peft_config_loaded or hasattr(model, "get_base_model")):  # those save an adapter alone
        raise AdapterError(
            "This model was exported with its prompts, and save_pretrained() would leave them out. Write it with "
            "trl_gqa_adapter.export(model, folder). To train it further, use LoRA, or go on from the adapter."
        )
