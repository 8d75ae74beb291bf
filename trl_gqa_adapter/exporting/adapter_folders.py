"""Builds the full-precision model that a saved adapter was trained as."""

from typing import Any

import peft
import torch
import transformers

from trl_gqa_adapter.compat import dtype_option
from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.storage.config_file import recorded_below
from trl_gqa_adapter.storage.state_dicts import resize_embeddings_to_fit
from trl_gqa_adapter.storage.tensor_file import read_tensors, reading_each_file_once

AUTO_CLASSES = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


def stages_of(adapter: str, below: str | None) -> list[tuple[str, Any]]:
    """Each adapter's place and config, from the lowest up."""
    config = _config_of(adapter)
    lower = recorded_below(config)
    if below is None and any(each.source is None for each in lower):
        raise AdapterError(f"{adapter} was trained over {lower[0]}. Save that one, and give its folder as `below`.")
    sources = [below] if below is not None else [str(each.source) for each in lower]
    return [*((source, _config_of(source)) for source in sources), (adapter, config)]


def _config_of(source: str) -> Any:
    try:
        return peft.PeftConfig.from_pretrained(source)
    except AdapterError:
        raise
    except ValueError as error:
        raise AdapterError(f"{source} is not an adapter: it has no readable adapter_config.json.") from error


@reading_each_file_once()
def load_stages(stages: list[tuple[str, Any]], base: str | None, dtype: object) -> Any:
    top = stages[-1][1]
    base = base or next(
        (config.base_model_name_or_path for _, config in stages if config.base_model_name_or_path), None
    )
    if base is None:
        raise AdapterError("The adapter does not name its base model. Give that as `base`.")
    config = transformers.AutoConfig.from_pretrained(base)
    if getattr(config, "quantization_config", None):
        raise AdapterError(f"{base} is stored quantized. Give the same model in full precision as `base`.")
    tensors = {key: tensor for source, _ in stages for key, tensor in read_tensors(source, {}).items()}
    for key, tensor in tensors.items():
        if top.task_type in ("SEQ_CLS", "TOKEN_CLS") and key.endswith((".score.weight", ".classifier.weight")):
            config.num_labels = len(tensor)
    model = _model_class(top, config).from_pretrained(
        base, config=config, **dtype_option(getattr(torch, str(dtype), dtype))
    )
    resize_embeddings_to_fit(model, tensors)
    for source, _ in stages:
        model = peft.PeftModel.from_pretrained(model, source, torch_device="cpu")
    return model


def _model_class(adapter: Any, config: Any) -> Any:
    task = getattr(adapter.task_type, "value", adapter.task_type)
    names = [AUTO_CLASSES.get(task), (adapter.auto_mapping or {}).get("base_model_class")]
    names += [name for name in config.architectures or () if name.endswith("ForConditionalGeneration")]
    found = (getattr(transformers, name, None) for name in names if name)
    return next(filter(None, found), transformers.AutoModelForCausalLM)
