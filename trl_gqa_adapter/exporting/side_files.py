"""The files of an export beside its weights: the tokenizer's, and others that belong with the model."""

import shutil
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.models.locations import Location


@dataclass(frozen=True)
class Group:
    """Files that are copied together, from the first folder that has one of the `marks`."""

    marks: tuple[str, ...]
    others: tuple[str, ...] = ()

    def is_in(self, folder: Path) -> bool:
        return any(any(folder.glob(pattern)) for pattern in self.marks)

    def copy(self, source: Path, target: Path) -> None:
        for found in {found for pattern in (*self.marks, *self.others) for found in source.glob(pattern)}:
            if found.is_dir():
                shutil.copytree(found, target / found.name, copy_function=shutil.copyfile)
            else:
                shutil.copyfile(found, target / found.name)


# Listed, because a base's folder can also hold its weights in other formats, which a runtime might prefer to ours.
TOKENIZER = Group(
    ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json"),
    ("tokenizer.*", "tokenization_*.py", "vocab.*", "merges.txt", "*.model", "*.tiktoken", "*_tokens*.json"),
)
CHAT_TEMPLATES = Group(("chat_template.*", "additional_chat_templates"))
PROCESSOR = Group(("*processor_config.json",), ("*processing_*.py",))
SENTENCE_TRANSFORMERS = Group(
    ("modules.json",), ("[1-9]_[A-Z]*", "config_sentence_transformers.json", "sentence_*.json")
)
OTHER_GROUPS = (SENTENCE_TRANSFORMERS, Group(("custom_generate",)), Group(("LICEN[CS]E*", "NOTICE*", "USE_POLICY*")))
GROUPS = (TOKENIZER, CHAT_TEMPLATES, PROCESSOR, *OTHER_GROUPS)
PATTERNS = ["generation_config.json", *(pattern for group in GROUPS for pattern in (*group.marks, *group.others))]


def adapter_folders(location: Location) -> list[Path]:
    """Its own, and for a named adapter the one above, where PEFT puts the model card and a Trainer the tokenizer."""
    folder = location.folder_with(PATTERNS)
    if folder is None:
        return []
    if location.options.get("subfolder") and location.commit():  # the cache has only the files that were asked for
        above = Location(location.path, {**location.options, "subfolder": ""})
        found = (above.file(name) for name in ("README.md", *TOKENIZER.marks, "chat_template.jinja"))
        return [folder, *{file.parent for file in found if file}]
    above_folder = folder.resolve().parent
    is_named = not (folder / "README.md").exists() and (above_folder / "README.md").exists()
    return [folder, above_folder] if is_named else [folder]


class SideFiles:
    def __init__(self, sources: Iterable[Any], base: Location) -> None:
        """`sources` are tokenizers and adapters' locations, of which the first with a tokenizer wins over the base."""
        found = [
            each
            for source in sources
            for each in (adapter_folders(source) if isinstance(source, Location) else [source])
        ]
        base_folder = base.folder_with(PATTERNS)
        self.folders = [each for each in (*found, base_folder) if isinstance(each, Path)]
        candidates = (each for each in (*found, base_folder) if not isinstance(each, Path) or TOKENIZER.is_in(each))
        self.source = next(filter(lambda each: each is not None, candidates), None)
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
            TOKENIZER.copy(self.source, target)
            CHAT_TEMPLATES.copy(self.source, target)
        elif self.source is not None:
            self.source.save_pretrained(target)
        if not any(map(Path.is_file, target.glob(PROCESSOR.marks[0]))):
            groups.append(PROCESSOR)
        for group in groups:
            if (folder := next(filter(group.is_in, self.folders), None)) is not None:
                group.copy(folder, target)
                has_template = CHAT_TEMPLATES.is_in(target) or getattr(self.tokenizer, "chat_template", None)
                if group is PROCESSOR and not has_template:  # then only the processor has one
                    CHAT_TEMPLATES.copy(folder, target)
