"""The commands of `python -m trl_gqa_adapter`."""
