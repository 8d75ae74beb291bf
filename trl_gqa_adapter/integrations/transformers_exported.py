"""Wrappers that let transformers load an exported model with its prompts. They must not import peft."""

from collections.abc import Callable
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers.utils import cached_file

from trl_gqa_adapter import patch_state
from trl_gqa_adapter.compat import can_name_weights_in_config, named_arguments
from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.storage import exported

HUB_OPTIONS = {"cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token"}


def get_config_dict(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    fields, rest = original(*args, **kwargs)
    if not exported.is_disguised(fields):
        return fields, rest
    fields = exported.without_disguise(fields)
    if patch_state.patched:  # under vLLM's plugin alone, transformers must go on finding no weights
        if not can_name_weights_in_config():
            raise AdapterError("An exported model with prompts needs transformers 4.57 or later. Load the adapter.")
        source = named_arguments(["cls", "pretrained_model_name_or_path"], args, kwargs)[
            "pretrained_model_name_or_path"
        ]
        options = {name: kwargs[name] for name in HUB_OPTIONS & kwargs.keys()}
        file = cached_file(str(source).removesuffix("config.json"), exported.PROMPTS_FILE, **options)
        weights = f"{exported.WEIGHTS_STEM}.safetensors.index.json"
        for each in filter(None, [fields.get("text_config"), fields]):  # a text model's class reads its half alone
            each.update({exported.KEY: {**fields[exported.KEY], "file": file}, "transformers_weights": weights})
    return fields, rest


def from_pretrained(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    model = result[0] if isinstance(result, tuple) else result
    # Only now: reading any model's config comes through this module, and must not load the modeling code.
    from trl_gqa_adapter.models.history import note_base_options

    source = named_arguments(["cls", "pretrained_model_name_or_path"], args, kwargs).get(
        "pretrained_model_name_or_path"
    )
    if str(source) == str(model.name_or_path):  # and not an adapter's folder, which the options would then be for
        note_base_options(model, kwargs)
    if (block := exported.block_of(model.config)) is not None:
        from trl_gqa_adapter.attention import fixed_prompts
        from trl_gqa_adapter.models.decoder import check_not_tensor_parallel, find_supported_decoder

        check_not_tensor_parallel(model)
        try:
            tensors = load_file(block["file"])
        except SafetensorError as error:
            raise AdapterError(f"{block['file']} is truncated or corrupt: {error}") from error
        fixed_prompts.attach(model, find_supported_decoder(model), exported.read_prompts(block, tensors.items()))
    return result


def save_pretrained(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    check_can_be_saved(model)
    return original(model, *args, **kwargs)


def check_can_be_saved(model: Any) -> None:
    if exported.block_of(getattr(model, "config", None)) is None:
        return
    if not (model._hf_peft_config_loaded or hasattr(model, "get_base_model")):  # those save an adapter alone
        raise AdapterError(
            "This model was exported with its prompts, and save_pretrained() would leave them out. Write it with "
            "trl_gqa_adapter.export(model, folder). To train it further, use LoRA, or go on from the adapter."
        )
