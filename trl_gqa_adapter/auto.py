"""Import this module to turn the patches on, before or after transformers, peft and trl."""

from trl_gqa_adapter.patches import patch

patch()
