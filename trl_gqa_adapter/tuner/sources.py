"""Remembers where each config was read from, and which tokenizer a Trainer had for each model."""

import weakref
from typing import Any

_sources: dict[int, str] = {}  # by id, since configs cannot be hashed and those of other methods are not ours to mark


def remember_source(config: object, source: str) -> None:
    _sources[id(config)] = source
    weakref.finalize(config, _sources.pop, id(config), None)


def source_of(config: object) -> str | None:
    return _sources.get(id(config))


_tokenizers: weakref.WeakKeyDictionary[object, object] = weakref.WeakKeyDictionary()


def remember_tokenizer(model: object, tokenizer: object) -> None:
    _tokenizers[model] = tokenizer


def tokenizer_of(model: object) -> Any:
    return _tokenizers.get(model)
