"""A folder that appears whole or not at all."""

import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trl_gqa_adapter.errors import AdapterError

SCRATCH = ".unfinished-export-"


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """Yields a scratch folder to fill."""
    exists = target.is_dir()  # then it may be a mount or someone's working directory, which cannot be replaced
    nearest = next(folder for folder in (target.absolute(), *target.absolute().parents) if folder.exists())
    prefix = SCRATCH if exists else f"{SCRATCH}{target.name[:64]}-"
    leftovers = [each for each in nearest.iterdir() if each.name.startswith(prefix)] if nearest.is_dir() else []
    for leftover in leftovers:
        message = f"{leftover} is left from an export that was killed, unless one is still running. Delete it."
        if exists:
            raise AdapterError(message)
        warnings.warn(message, stacklevel=2)
    if os.path.lexists(target) and not (target.is_dir() and not any(target.iterdir())):
        raise AdapterError(f"{target} exists and is not an empty folder. Nothing is overwritten: choose another.")
    with tempfile.TemporaryDirectory(prefix=prefix, dir=nearest) as scratch:
        (filled := Path(scratch, "model")).mkdir()
        yield filled
        if not exists:
            target.parent.mkdir(parents=True, exist_ok=True)
            filled.rename(target)
            return
        for file in sorted(filled.iterdir(), key=lambda file: file.name == "config.json"):  # nothing loads without it
            file.rename(target / file.name)
