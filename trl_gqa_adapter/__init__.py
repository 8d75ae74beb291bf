"""LLaMA-Adapter and NEFTune for TRL and the Hugging Face Trainer. Importing this package patches nothing."""

from typing import TYPE_CHECKING

from trl_gqa_adapter.errors import AdapterError, SeamError, UnsupportedModelError
from trl_gqa_adapter.patches import PatchStatus, patch, status, unpatch

__version__ = "0.3.0"
__all__ = [
    "AdapterError",
    "LlamaAdapterConfig",
    "LlamaAdapterV2Config",
    "NEFTuneCallback",
    "PatchStatus",
    "SeamError",
    "UnsupportedModelError",
    "export",
    "patch",
    "register_model_type",
    "status",
    "unpatch",
]

if TYPE_CHECKING:
    from trl_gqa_adapter.exporting.export import export
    from trl_gqa_adapter.neftune.callback import NEFTuneCallback
    from trl_gqa_adapter.registration.model_types import register_model_type
    from trl_gqa_adapter.tuner.config import LlamaAdapterConfig, LlamaAdapterV2Config
else:

    def __getattr__(name: str) -> object:
        """These names need torch, which `import trl_gqa_adapter.auto` must not load."""
        match name:
            case "LlamaAdapterConfig" | "LlamaAdapterV2Config":
                from trl_gqa_adapter.tuner import config as home
            case "export":
                from trl_gqa_adapter.exporting import export as home
            case "NEFTuneCallback":
                from trl_gqa_adapter.neftune import callback as home
            case "register_model_type":
                from trl_gqa_adapter.registration import model_types as home
            case _:
                raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(home, name)
