"""LLaMA-Adapter and NEFTune for TRL and the Hugging Face Trainer. Importing this package patches nothing."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trl_gqa_adapter.errors import AdapterError, SeamError, UnsupportedModelError
from trl_gqa_adapter.patches import PatchStatus, patch, status, unpatch

if TYPE_CHECKING:
    from trl_gqa_adapter.adapter.config import LlamaAdapterConfig
    from trl_gqa_adapter.neftune.callback import NEFTuneCallback
    from trl_gqa_adapter.registration import register_model_type

__version__ = "0.2.0"
__all__ = [
    "AdapterError",
    "LlamaAdapterConfig",
    "NEFTuneCallback",
    "PatchStatus",
    "SeamError",
    "UnsupportedModelError",
    "patch",
    "register_model_type",
    "status",
    "unpatch",
]

# These need torch, which `import trl_gqa_adapter.auto` must not load.
_LAZY = {
    "LlamaAdapterConfig": "adapter.config",
    "NEFTuneCallback": "neftune.callback",
    "register_model_type": "registration",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
