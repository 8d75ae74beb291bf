"""The tokenizer, the chat template and the generation config of an export."""

import copy
import warnings
from pathlib import Path
from typing import Any

import transformers

from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.models.base_files import has_file, was_resized

TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


def write_text_files(model: Any, tokenizer: Any, adapters: list[str], folder: Path) -> None:
    """Each comes from the first of the adapters' folders that has one, or else from the base's."""
    base = model.name_or_path
    if tokenizer is None:
        source = next((each for each in (*adapters, base) if has_file(each, *TOKENIZER_FILES)), None)
        tokenizer = None if source is None else transformers.AutoTokenizer.from_pretrained(source)
        if source == base and was_resized(model):
            raise AdapterError(
                "Tokens were added to this model, and only the base's tokenizer was found. Save yours in the adapter's "
                "folder, or pass it to export() as `tokenizer`."
            )
    if (source := next((each for each in (*adapters, base) if has_file(each, *PROCESSOR_FILES)), None)) is not None:
        transformers.AutoProcessor.from_pretrained(source).save_pretrained(folder)
    if tokenizer is None:
        warnings.warn("Neither the adapter nor its base has a tokenizer, so the export has none.", stacklevel=2)
    else:
        tokenizer.save_pretrained(folder)
    if model.can_generate():
        _generation_config(model, getattr(tokenizer, "tokenizer", tokenizer), adapters).save_pretrained(folder)


def _generation_config(model: Any, tokenizer: Any, adapters: list[str]) -> Any:
    source = next((each for each in adapters if has_file(each, "generation_config.json")), None)
    own = model.generation_config if source is None else transformers.GenerationConfig.from_pretrained(source)
    config, end = copy.deepcopy(own), getattr(tokenizer, "eos_token_id", None)
    ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    if end is not None and end not in ends:  # training ended each answer with it, but PEFT saves no such config
        config.eos_token_id = [end, *(each for each in ends if each is not None)]
    return config
