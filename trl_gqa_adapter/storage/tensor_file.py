"""Reads an adapter's tensors from a folder or the Hub."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import peft
from huggingface_hub import hf_hub_download
from huggingface_hub.utils import EntryNotFoundError
from safetensors import SafetensorError
from torch import Tensor

from trl_gqa_adapter.compat import parameter_names
from trl_gqa_adapter.context import setting
from trl_gqa_adapter.errors import AdapterError

FILE_NAMES = ("adapter_model.safetensors", "adapter_model.bin")

_kept: ContextVar[dict[Path, dict[str, Tensor]] | None] = ContextVar("kept", default=None)  # by folder


def hub_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a call's options that say where to find a file."""
    options = {**options, "token": options.get("token") or options.get("use_auth_token")}
    return {name: options[name] for name in parameter_names(hf_hub_download) if options.get(name) not in (None, "")}


def has_tensor_file(folder: Path) -> bool:
    return any((folder / name).is_file() for name in FILE_NAMES)


def read_tensors(source: str | os.PathLike[str], options: Mapping[str, Any]) -> dict[str, Tensor]:
    hub = hub_options(options)
    folder = Path(source, hub.get("subfolder", "")) if os.path.isdir(source) else _downloaded(str(source), hub)
    if folder is None or not has_tensor_file(folder):
        where = " in the cache" if folder is None and hub.get("local_files_only") else ""
        raise AdapterError(f"The adapter's weights are missing: {folder or source} has no {FILE_NAMES[0]}{where}.")
    kept = {} if (shared := _kept.get()) is None else shared
    if folder not in kept:
        try:
            kept[folder] = peft.load_peft_weights(str(folder), device="cpu")
        except (SafetensorError, UnpicklingError, EOFError, RuntimeError) as error:
            raise AdapterError(f"The adapter_model file in {source} is truncated or corrupt: {error}") from error
    return dict(kept[folder])


@contextmanager
def reading_each_file_once() -> Iterator[None]:
    with setting(_kept, {}):
        yield


def _downloaded(repository: str, hub: dict[str, Any]) -> Path | None:
    """PEFT would first ask the Hub which file exists, even with `local_files_only`."""
    for name in FILE_NAMES:
        try:
            return Path(hf_hub_download(repository, name, **hub)).parent
        except EntryNotFoundError:
            continue
    return None
