"""Remembers which folder or repository each config was read from, so that an error can name an adapter."""

import weakref

_sources: dict[int, str] = {}  # by id, since configs cannot be hashed and those of other methods are not ours to mark


def remember_source(config: object, source: str) -> None:
    _sources[id(config)] = source
    weakref.finalize(config, _sources.pop, id(config), None)


def source_of(config: object) -> str | None:
    return _sources.get(id(config))
