"""Saved adapters: the one load, the one save, and the formats. See docs/file-format.md."""
