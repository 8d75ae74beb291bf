"""Finds the modules whose output gets noise."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel


def input_tables(model: nn.Module) -> list[nn.Module]:
    """The model's own input embeddings first, then those of every model inside it, and any that are tied to them."""
    declared = list(dict.fromkeys(table for module in model.modules() for table in _declared_tables(module)))
    if not declared:
        raise ValueError(f"NEFTune needs a model with get_input_embeddings(), and {type(model).__name__} has none.")
    targets = (decoder._modules.get("embed_tokens") for decoder in decoders(model))  # FSMT does not declare this one
    declared += [table for table in targets if table is not None]
    weights = {id(weight) for table in declared for weight in table.parameters()}
    tied = (module for module in model.modules() if isinstance(module, nn.Embedding) and id(module.weight) in weights)
    return list(dict.fromkeys([*declared, *tied]))


def _declared_tables(module: Any) -> Iterator[nn.Module]:
    if not hasattr(type(module), "get_input_embeddings") and "get_input_embeddings" not in vars(module):
        return  # not by `hasattr(module, ...)`, which a wrapper would pass on to the model inside
    try:
        table = module.get_input_embeddings()
    except (NotImplementedError, AttributeError):  # how transformers' vision and audio towers say that they have none
        return
    if isinstance(table, nn.Module):
        yield from table if isinstance(table, nn.ModuleList) else [table]


def decoders(model: nn.Module) -> set[nn.Module]:
    """Those of encoder-decoders."""
    owners = (module for module in model.modules() if isinstance(module, PreTrainedModel))
    pairs = (owner for owner in owners if getattr(owner.config, "is_encoder_decoder", False))
    return {child for owner in pairs for name, child in owner.named_children() if name.endswith("decoder")}


def output_gain(table: nn.Module) -> Any:
    """Gemma's table multiplies its rows on the way out, by a number or a tensor."""
    return next((part.embed_scale for part in table.modules() if hasattr(part, "embed_scale")), 1.0)
