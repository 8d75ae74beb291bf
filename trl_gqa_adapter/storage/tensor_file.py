"""Reads an adapter's tensors from a folder or the Hub."""

from pathlib import Path
from pickle import UnpicklingError

import peft
from safetensors import SafetensorError
from torch import Tensor

from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.models.locations import Location

FILE_NAMES = ("adapter_model.safetensors", "adapter_model.bin")


def has_tensor_file(folder: Path) -> bool:
    return any((folder / name).is_file() for name in FILE_NAMES)


def read_tensors(source: Location) -> dict[str, Tensor]:
    # PEFT is given a folder, since it would ask the Hub which file exists, even with `local_files_only`.
    file = next(filter(None, map(source.file, FILE_NAMES)), None)
    if file is None:
        where = " in the cache" if source.options.get("local_files_only") else ""
        raise AdapterError(f"The adapter's weights are missing: {source} has no {FILE_NAMES[0]}{where}.")
    try:
        tensors: dict[str, Tensor] = peft.load_peft_weights(str(file.parent), device="cpu")
    except (SafetensorError, UnpicklingError, EOFError, RuntimeError) as error:
        raise AdapterError(f"The adapter_model file in {source} is truncated or corrupt: {error}") from error
    return tensors
