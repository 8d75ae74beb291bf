"""Questions about the files that a model was loaded from."""

import os
import re
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def has_file(source: str, *names: str, **hub_options: Any) -> bool:
    if os.path.isdir(source) or not HUB_NAME.fullmatch(source):
        return bool(source) and any(Path(source, name).is_file() for name in names)
    lenient = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    return any(cached_file(source, name, **hub_options, **lenient) for name in names)


def vocabulary_size(config: Any) -> int:
    size: int = getattr(config, "text_config", config).vocab_size
    return size


def was_resized(model: Any) -> bool:
    """Whether its embeddings have another size than on disk, as far as that can be told without the network."""
    if not has_file(model.name_or_path, "config.json", local_files_only=True):
        return False
    saved, _ = model.config.get_config_dict(model.name_or_path, local_files_only=True)
    size = vocabulary_size(model.config)
    return bool(saved.get("text_config", saved).get("vocab_size", size) != size)
