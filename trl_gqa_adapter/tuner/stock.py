"""The models that stay on stock PEFT's own adaption prompt."""

from peft.tuners.adaption_prompt.config import TRANSFORMERS_MODEL_CONFIG
from torch import nn

from trl_gqa_adapter.errors import AdapterError, UnsupportedModelError
from trl_gqa_adapter.models.decoder import find_supported_decoder, model_types
from trl_gqa_adapter.tuner.config import AdaptionPromptConfig, OwnConfig, has_extra_modules


def runs_on_stock_peft(model: nn.Module) -> bool:
    """Whether PEFT's table has this type, as it has gpt2 or one that a script put there, and we cannot serve it."""
    if model_types(model)[0] not in TRANSFORMERS_MODEL_CONFIG or model_types(model)[0] in ("llama", "mistral"):
        return False
    try:
        find_supported_decoder(model)
    except UnsupportedModelError:
        return True
    return False


def check_fits_stock(model: nn.Module, config: AdaptionPromptConfig) -> None:
    if isinstance(config, OwnConfig) or has_extra_modules(config):
        raise AdapterError(
            f"{model_types(model)[0]} runs on stock PEFT, which takes only a plain AdaptionPromptConfig, without "
            "modules_to_save or trainable_token_indices."
        )
