"""A folder or a Hub repository that a base or an adapter was loaded from."""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.utils import LocalEntryNotFoundError, tqdm
from transformers.utils import cached_file

HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
COMMIT_IN_CACHE = re.compile(r"/snapshots/([0-9a-f]{40})/")
CONFIG_FILES = ("config.json", "adapter_config.json")
LOCATING_OPTIONS = ("revision", "subfolder", "cache_dir")
HUB_OPTIONS = (*LOCATING_OPTIONS, "token", "local_files_only", "force_download", "proxies")


class _NoBar(tqdm):
    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **{**kwargs, "disable": True})


@dataclass(frozen=True)
class Location:
    path: str
    options: dict[str, Any] = field(default_factory=dict)  # as `from_pretrained` takes them

    @classmethod
    def of_call(cls, path: str | os.PathLike[str], arguments: Mapping[str, object]) -> "Location":
        """With those of a call's keyword arguments that say where to find a file, and how."""
        arguments = {**arguments, "token": arguments.get("token") or arguments.get("use_auth_token")}
        options = {name: arguments[name] for name in HUB_OPTIONS if arguments.get(name)}
        if "revision" in options:  # from transformers 5, it can carry the commit of another repository: the base's
            options["revision"] = str(options["revision"])
        return cls(os.fspath(path), options)

    def __str__(self) -> str:
        return "/".join(filter(None, [self.path, self.options.get("subfolder")]))

    def file(self, name: str, download: bool = True) -> Path | None:
        if os.path.isdir(self.path) or not HUB_NAME.fullmatch(self.path):
            return Path(str(self), name) if self.path and Path(str(self), name).is_file() else None
        lenient = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
        offline = {} if download else {"local_files_only": True, "force_download": False}
        found = cached_file(self.path, name, **{**self.options, **offline, **lenient})
        return None if found is None else Path(found)

    def cached_config(self) -> Path | None:
        return next(filter(None, (self.file(name, download=False) for name in CONFIG_FILES)), None)

    def commit(self) -> str | None:
        """The commit that the Hub's cache has for this revision. A folder has none."""
        config = None if os.path.isdir(self.path) else self.cached_config()
        found = config and COMMIT_IN_CACHE.search(config.as_posix())
        return found[1] if found else None

    def folder_with(self, patterns: Iterable[str]) -> Path | None:
        """The folder on this machine, or None if it is gone. Files that match, here or in the root, are downloaded."""
        if (commit := self.commit()) is not None:
            wanted = [
                os.path.join(each, f"{name}*") for name in patterns for each in {"", self.options.get("subfolder", "")}
            ]
            cache = self.options.get("cache_dir")
            with suppress(LocalEntryNotFoundError):  # offline, the cached files are all that there is
                snapshot_download(self.path, revision=commit, cache_dir=cache, allow_patterns=wanted, tqdm_class=_NoBar)
        config = self.cached_config()
        return None if config is None else config.parent
