"""Wrappers of the methods that write and read adapter_config.json."""

import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trl_gqa_adapter.compat import named_arguments
from trl_gqa_adapter.context import setting
from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.storage import config_file
from trl_gqa_adapter.tuner.config import PeftConfig

FILE_NAME = "adapter_config.json"


@dataclass
class ConfigRead:
    config: PeftConfig
    source: str
    options: dict[str, Any]  # as the library passed them, so they lead to the same revision


_listener: ContextVar[Callable[[ConfigRead], None] | None] = ContextVar("listener", default=None)


@contextmanager
def on_config_read(listener: Callable[[ConfigRead], None]) -> Iterator[None]:
    """Tells a loader what kind of adapter it has met, without a file being read for that."""
    with setting(_listener, listener):
        yield


def save_pretrained(original: Callable[..., Any], config: PeftConfig, *args: Any, **kwargs: Any) -> Any:
    if not config_file.involves_prompts(config):
        return original(config, *args, **kwargs)
    options = named_arguments(["save_directory"], args, kwargs)
    folder = Path(options.pop("save_directory"))
    with (
        tempfile.TemporaryDirectory() as scratch
    ):  # so that the folder never holds a file that stock PEFT would misread
        original(config, scratch, **options)
        fields = json.loads(Path(scratch, FILE_NAME).read_text(encoding="utf-8"))
    text = json.dumps(config_file.to_saved(fields, config), indent=2, sort_keys=True)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / FILE_NAME).write_text(text, encoding="utf-8")
    config_file.write_stacked_note(folder, config)
    return None


def from_json_file(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        fields = original(*args, **kwargs)
    except json.JSONDecodeError as error:
        if '"adapter_l' not in error.doc:  # the start of a prompt's first key
            raise
        path = named_arguments(["cls", "path_json_file"], args, kwargs).get("path_json_file", "")
        raise AdapterError(f"The {FILE_NAME} in {os.path.dirname(path)} is truncated or corrupt: {error}") from error
    return config_file.from_saved(fields) if isinstance(fields, dict) else fields


def from_pretrained(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    config = original(*args, **kwargs)
    options = named_arguments(["pretrained_model_name_or_path", "subfolder"], without_class(args), kwargs)
    source = str(options.pop("pretrained_model_name_or_path", ""))
    if config_file.involves_prompts(config):
        config = config_file.with_block_applied(config)
    if (listener := _listener.get()) is not None and config_file.involves_prompts(config):
        listener(ConfigRead(config, source, options))
    return config


def without_class(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Another library may have replaced a class method with a plain function."""
    return args[1:] if args and isinstance(args[0], type) else args
