"""Loads a base in full precision, with the class and the config that an adapter was trained on."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel

from trl_gqa_adapter.compat import dtype_option, parameter_names
from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.models.base_weights import embedding_tables, vocabulary_size
from trl_gqa_adapter.models.history import WEIGHT_OPTIONS
from trl_gqa_adapter.models.locations import Location
from trl_gqa_adapter.storage.base_record import BaseRecord
from trl_gqa_adapter.storage.state_dicts import resize_embeddings, saved_vocabulary_size
from trl_gqa_adapter.tuner.config import PeftConfig, task_name

AUTO_CLASSES = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
DEQUANTIZING_CONFIGS = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}
HEAD_WEIGHTS = (".score.weight", ".classifier.weight")
# These wait until the model is loaded: its table is built with the stored size, which a new token's id can exceed.
SET_AFTER_LOADING = ("vocab_size", "_token_id")


def load_base(
    location: Location, record: BaseRecord, adapter: PeftConfig, tensors: dict[str, Tensor], dtype: torch.dtype | None
) -> tuple[PreTrainedModel, list[str]]:
    """Also returns the keys of the weights that the stored base lacks, wholly or in part. They hold NaN there."""
    files = {name: value for name, value in record.options.items() if name in WEIGHT_OPTIONS}
    options = {**location.options, **(files if location.path == record.name else {})}
    # A cast to 16 bits waits until the adapter is folded in. In fp32, a head that it holds must load unrounded.
    options |= dtype_option(dtype if dtype is torch.float32 else "auto")
    try:
        model_class, config = _class_and_config(location, record, adapter, tensors)
        model, report = model_class.from_pretrained(
            location.path, config=config, ignore_mismatched_sizes=True, output_loading_info=True, **options
        )
    except AdapterError:
        raise
    except Exception as error:  # each file format has its own errors, and few of them name the file
        raise AdapterError(
            f"The base {location} cannot be loaded. If it has moved, give it as `base`. {error}"
        ) from error
    if model._hf_peft_config_loaded:
        raise AdapterError(f"The base {location} holds an adapter's files beside its own. Move those elsewhere.")
    mismatched = (each if isinstance(each, str) else each[0] for each in report["mismatched_keys"])
    state = model.state_dict()
    lacking = [key for key in (*report["missing_keys"], *mismatched) if key in state and state[key].is_floating_point()]
    for key in lacking:
        state[key].fill_(torch.nan)
    changes = record.config_changes
    size = changes.get("text_config.vocab_size", changes.get("vocab_size")) or saved_vocabulary_size(model, tensors)
    lacking += _resize(model, size or vocabulary_size(model.config))
    _apply(model.config, {name: value for name, value in changes.items() if name.endswith(SET_AFTER_LOADING)})
    return model, lacking


def _class_and_config(
    location: Location, record: BaseRecord, adapter: PeftConfig, tensors: dict[str, Tensor]
) -> tuple[Any, PretrainedConfig]:
    stored, _ = PretrainedConfig.get_config_dict(location.path, **location.options)
    if (quantization := stored.get("quantization_config")) and not _can_dequantize(quantization):
        raise AdapterError(f"{location} is stored quantized. Give the same model in full precision as `base`.")
    name = record.model_class or _guessed_class(adapter, stored.get("architectures") or [], tensors)
    if (model_class := getattr(transformers, name, None)) is None:
        raise AdapterError(f"The adapter was trained on a {name}, which transformers {transformers.__version__} lacks.")
    # A text model's own config class takes its half out of a multimodal checkpoint's.
    own_class = getattr(model_class, "config_class", None) or transformers.AutoConfig
    config_class = getattr(transformers, record.config_class or "", own_class)
    config = config_class.from_pretrained(location.path, **location.options)
    changes = {name: value for name, value in record.config_changes.items() if not name.endswith(SET_AFTER_LOADING)}
    is_same_major = str(record.transformers_version).split(".")[0] == transformers.__version__.split(".")[0]
    if not is_same_major and (rope := next((name for name in changes if "rope_" in name), None)):
        raise AdapterError(
            f"The adapter was trained with its own {rope}, which transformers 4 and 5 store in different ways. Export "
            f"it with transformers {record.transformers_version}."
        )
    _apply(config, changes)
    if quantization:
        config.quantization_config = {**quantization, "dequantize": True}
    heads = [len(tensor) for key, tensor in tensors.items() if key.endswith(HEAD_WEIGHTS)]
    if heads and record.model_class is None and heads[-1] != config.num_labels:
        config.num_labels = heads[-1]
    return model_class, config


def _can_dequantize(quantization: Mapping[str, object]) -> bool:
    """Models such as gpt-oss are published in these formats alone, and TRL trains them dequantized."""
    loader = getattr(transformers, DEQUANTIZING_CONFIGS.get(str(quantization.get("quant_method")), ""), None)
    return loader is not None and "dequantize" in parameter_names(loader)


def _guessed_class(adapter: PeftConfig, architectures: list[str], tensors: dict[str, Tensor]) -> str:
    """For an adapter without a record."""
    names = [(adapter.auto_mapping or {}).get("base_model_class")]
    names += [AUTO_CLASSES.get(task_name(adapter))]
    if any(".language_model." in key for key in tensors):  # and not the text half alone
        names += [name for name in architectures if name.endswith("ForConditionalGeneration")]
    return next((name for name in names if name and hasattr(transformers, name)), "AutoModelForCausalLM")


def _apply(config: PretrainedConfig, changes: Mapping[str, Any]) -> None:
    for dotted, value in changes.items():
        *towers, name = dotted.split(".")
        if name == "id2label" and value:
            value = {int(index): label for index, label in value.items()}
        if name != "model_type":
            setattr(reduce(getattr, towers, config), name, value)


@torch.no_grad()
def _resize(model: PreTrainedModel, size: int) -> list[str]:
    """Returns the keys of the weights that have gained rows."""
    stored = vocabulary_size(model.config)
    resize_embeddings(model, size)
    tables = embedding_tables(model) if size > stored else []
    grown = [parameter for table in tables for parameter in table.parameters()]
    for parameter in grown:
        parameter[stored:] = torch.nan
    return [key for key, each in model.named_parameters(remove_duplicate=False) if any(each is one for one in grown)]
