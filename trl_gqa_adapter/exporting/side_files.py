"""The files of an export beside its weights: the tokenizer's, and others that belong with the model."""

import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import transformers

from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.models.locations import Location
from trl_gqa_adapter.storage.file_groups import (
    CHAT_TEMPLATES,
    OTHER_GROUPS,
    PATTERNS,
    PROCESSOR,
    TOKENIZER,
    copy_tokenizer,
)


def _folders_of(adapter: Location) -> list[Path]:
    """Its own, and for a named adapter the one above, where PEFT puts the model card and a Trainer the tokenizer."""
    if (folder := adapter.folder_with([*PATTERNS, "README.md"])) is None:
        return []
    above = folder.resolve().parent
    has_nothing_else = all(file.name.startswith(("adapter_", ".")) for file in folder.iterdir())
    return [folder, above] if has_nothing_else and (above / "README.md").exists() else [folder]


class SideFiles:
    def __init__(self, sources: Iterable[object], base: Location) -> None:
        """`sources` are tokenizers and adapters' locations, of which the first with a tokenizer wins over the base."""
        found: list[Any] = []
        for source in filter(lambda each: each is not None, sources):
            found += _folders_of(source) if isinstance(source, Location) else [source]
        if (base_folder := base.folder_with(PATTERNS)) is not None:
            found.append(base_folder)
        self.folders = [each for each in found if isinstance(each, Path)]
        self.source = next((each for each in found if not isinstance(each, Path) or TOKENIZER.is_in(each)), None)
        self.is_the_bases = self.source is not None and self.source is base_folder
        self.tokenizer = self._load_tokenizer()

    def _load_tokenizer(self) -> Any:
        if self.source is None:
            warnings.warn("Neither the adapter nor its base has a tokenizer, so the export has none.", stacklevel=2)
        if not isinstance(self.source, Path):
            return getattr(self.source, "tokenizer", self.source)  # a processor holds one
        try:
            return transformers.AutoTokenizer.from_pretrained(self.source)
        except Exception as error:  # the tokenizers library raises no narrower class
            cause = f"The tokenizer in {self.source} cannot be loaded: {error!r}."
            if not self.is_the_bases:
                raise AdapterError(f"{cause} Mend it, or give the one that trained as `tokenizer`.") from error
            warnings.warn(f"{cause} Its files are copied as the base has them.", stacklevel=2)
            return None

    def write(self, target: Path) -> None:
        groups = list(OTHER_GROUPS)
        if isinstance(self.source, Path):
            copy_tokenizer(self.source, target)
        elif self.source is not None:
            self.source.save_pretrained(target)
        if not PROCESSOR.is_in(target):
            groups.append(PROCESSOR)
        for group in groups:
            if (folder := next(filter(group.is_in, self.folders), None)) is not None:
                group.copy(folder, target)
                has_template = CHAT_TEMPLATES.is_in(target) or getattr(self.tokenizer, "chat_template", None)
                if group is PROCESSOR and not has_template:  # then only the processor has one
                    CHAT_TEMPLATES.copy(folder, target)
