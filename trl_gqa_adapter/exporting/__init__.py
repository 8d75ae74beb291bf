"""Turns a base and its adapters into one folder that needs nothing else. See docs/serving.md."""
