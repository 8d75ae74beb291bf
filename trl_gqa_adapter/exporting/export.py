"""`export`, for a live model or a saved adapter."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers
from torch import nn
from transformers.utils import logging

from trl_gqa_adapter.compat import uncompiled
from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.exporting.new_folder import new_folder
from trl_gqa_adapter.exporting.prompts import prompt_states
from trl_gqa_adapter.exporting.readme import write_readme
from trl_gqa_adapter.exporting.stages import Choices
from trl_gqa_adapter.exporting.stopping import write_generation_config
from trl_gqa_adapter.exporting.trained_model import TrainedModel, from_folder, from_memory
from trl_gqa_adapter.exporting.weight_files import WeightWriter
from trl_gqa_adapter.models.base_weights import compute_dtype
from trl_gqa_adapter.patch_state import require_patches
from trl_gqa_adapter.storage import exported

Place = str | os.PathLike[str]
DTYPES = {"auto": None, "bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def export(
    model: nn.Module | Place,
    folder: Place,
    *,
    tokenizer: object = None,
    base: Place | None = None,
    below: Place | None = None,
    dtype: torch.dtype | str = "auto",
) -> None:
    """Write the base and its running adapters as one model. `model` itself is left as it is.

    Args:
        model: A model with adapters, or a saved adapter's folder or Hub name.
        folder: One that is empty or does not exist yet.
        tokenizer: A tokenizer, or its folder or Hub name. By default, the one that trained the adapter.
        base: A base in full precision to use in place of the one that trained, even if its weights differ.
        below: The folder of the adapter that this one was stacked on, if it is not where this one says.
        dtype: That of the exported weights. By default the base's.
    """
    require_patches("export a model")
    if (dtype_name := str(dtype).removeprefix("torch.")) not in DTYPES:
        raise AdapterError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}.")
    with new_folder(Path(folder)) as scratch, _without_transformers_reports():
        if isinstance(tokenizer, (str, os.PathLike)):
            tokenizer = _load_tokenizer(os.fspath(tokenizer))
        named_base, lower = (None if each is None else os.fspath(each) for each in (base, below))
        choices = Choices(tokenizer, named_base, lower, DTYPES[dtype_name])
        if isinstance(model, nn.Module):
            _write(from_memory(uncompiled(model), choices), choices.dtype, scratch)
        else:
            _write(from_folder(os.fspath(model), choices), choices.dtype, scratch)


def _load_tokenizer(source: str) -> object:
    try:
        return transformers.AutoTokenizer.from_pretrained(source)
    except (OSError, ValueError) as error:
        raise AdapterError(f"No tokenizer can be loaded from {source}: {error}") from error


def _write(trained: TrainedModel, dtype: torch.dtype | None, folder: Path) -> None:
    """The weights take long, so all that can fail without them comes first."""
    model = trained.model
    weights = WeightWriter(model, dtype)
    prompts = prompt_states(model, dtype or compute_dtype(model))
    if prompts:
        exported.write_prompts(folder, prompts)
    trained.side_files.write(folder)
    if trained.generation is not None:
        write_generation_config(trained.generation, trained.side_files.tokenizer, folder)
    write_readme(model, bool(prompts), folder)
    weights.write(folder, exported.WEIGHTS_STEM if prompts else "model", with_index=bool(prompts))
    if prompts:
        exported.disguise(folder, prompts)


@contextmanager
def _without_transformers_reports() -> Iterator[None]:
    """It would show a bar for each shard, and warn of missing weights that the adapter goes on to supply."""
    has_bars, verbosity = logging.is_progress_bar_enabled(), logging.get_verbosity()
    logging._tqdm_active = False  # `disable_progress_bar` would also hide a long download's
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging._tqdm_active = has_bars
        logging.set_verbosity(verbosity)
