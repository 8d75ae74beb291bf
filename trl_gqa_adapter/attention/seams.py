"""Chooses the seam for a decoder's attention layers."""

from torch import nn
from torch.utils.hooks import RemovableHandle

from trl_gqa_adapter.attention import dispatch_seam, hook_seam
from trl_gqa_adapter.attention.prompt_states import KeyReader, project_keys
from trl_gqa_adapter.models.decoder import Decoder
from trl_gqa_adapter.models.families import KeySource


def key_reader(decoder: Decoder) -> KeyReader:
    return dispatch_seam.probe_keys if decoder.has_dispatch and decoder.key_source is KeySource.PROBE else project_keys


def attach(decoder: Decoder, attention: nn.Module, handles: list[RemovableHandle]) -> None:
    """Make the layer add the terms of its `adaption` module."""
    if decoder.has_dispatch:
        dispatch_seam.attach(attention, key_reader(decoder), handles)
    else:
        hook_seam.attach(attention, handles)
