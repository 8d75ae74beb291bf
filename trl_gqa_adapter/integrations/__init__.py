"""The wrappers that the patches install. Each takes the library's own function first, as `original`.

A call that involves no adaption prompt must reach `original` with its arguments as they came. Another library's
wrapper may hide the signature, so arguments are read by the leading names that every release shares.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import model_cards as model_cards
    from . import peft_config as peft_config
    from . import peft_functions as peft_functions
    from . import peft_helpers as peft_helpers
    from . import peft_loading as peft_loading
    from . import peft_model as peft_model
    from . import torch_fsdp as torch_fsdp
    from . import trainer as trainer
    from . import trainer_checkpoints as trainer_checkpoints
    from . import trainer_neftune as trainer_neftune
    from . import trainer_progress as trainer_progress
    from . import transformers_adapters as transformers_adapters
    from . import transformers_attention as transformers_attention
    from . import transformers_exported as transformers_exported
    from . import trl_adapters as trl_adapters
    from . import trl_arguments as trl_arguments
    from . import vllm_loading as vllm_loading
else:

    def __getattr__(name: str) -> object:
        """Each module is imported when one of its wrappers is first called."""
        if name.startswith("__"):
            raise AttributeError(name)
        return import_module(f"{__name__}.{name}")
