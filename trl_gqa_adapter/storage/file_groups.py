"""The files that lie beside a model's weights and belong with it, such as its tokenizer's."""

import shutil
from dataclasses import dataclass
from pathlib import Path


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


def copy_tokenizer(source: Path, target: Path) -> None:
    TOKENIZER.copy(source, target)
    CHAT_TEMPLATES.copy(source, target)
