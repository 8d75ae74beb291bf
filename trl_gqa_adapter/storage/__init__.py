"""Saved adapters: the config file, the tensors' keys, and the checks on a file. See docs/file-format.md."""
