"""The adapters themselves: their configs, their modules, and the record of what they added to a model."""
