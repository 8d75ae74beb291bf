"""Traces the ids of one look-up back to the batch, which a model may have sliced, turned, copied or padded.

Lengths are a tensor of the ids' shape: 0 for padding, and UNKNOWN for a token that was not found.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trl_gqa_adapter.neftune.lengths import LAYOUT_KEYS, target_mask

UNKNOWN = -1
Measure = Callable[[Tensor, Mapping[str, Any]], Tensor | None]  # as `example_lengths`


@dataclass
class ModelCall:
    inputs: dict[str, Any]
    config: object = None
    is_decoder: bool = False  # of an encoder-decoder

    @property
    def pad_id(self) -> int | None:
        found = getattr(self.config, "pad_token_id", None)
        return found if isinstance(found, int) else None


@dataclass
class Batch:
    ids: Tensor
    layout: dict[str, Any]  # the mask, positions and boundaries that came with them
    pad_id: int | None

    def lengths(self, measure: Measure, device: torch.device) -> Tensor:
        found = measure(self.ids.to(device).reshape(-1, self.ids.shape[-1]), self.layout)
        return _unknown(self.ids.to(device)) if found is None else found.view(self.ids.shape)


def are_ids(value: object) -> bool:
    return (
        isinstance(value, Tensor) and value.dtype in (torch.long, torch.int) and value.dim() > 0 and value.numel() > 0
    )


def are_token_types(ids: Tensor, calls: list[ModelCall]) -> bool:
    """GPT-2 looks its token types up in the table of its words."""
    types = (call.inputs.get("token_type_ids") for call in calls)
    return any(isinstance(each, Tensor) and _extent(each) == _extent(ids) for each in types)


def is_only_padding(ids: Tensor, calls: list[ModelCall]) -> Tensor:
    """LED looks up, on its own, the padding that it adds."""
    pad_id = calls[-1].pad_id if calls else None
    return (ids == (UNKNOWN if pad_id is None else pad_id)).all()


def lengths_of(ids: Tensor, calls: list[ModelCall], measure: Measure) -> tuple[Tensor, bool]:
    """The lengths, and whether it is clear without reading them that none is UNKNOWN."""
    batches = sorted(_batches(calls), key=lambda batch: not batch.layout)
    for batch in batches:
        is_the_batch = _extent(batch.ids) == _extent(ids) and batch.ids.is_contiguous() and ids.is_contiguous()
        if is_the_batch and (batch.layout or not batches[0].layout):
            found = measure(ids.view(-1, batch.ids.shape[-1]), batch.layout)
            if found is not None:
                return found.view(ids.shape), True
    lengths = _unknown(ids)
    for group in ([each for each in batches if each.layout], [each for each in batches if not each.layout]):
        measured = [(batch, batch.lengths(measure, ids.device)) for batch in group]
        for find in (_as_a_view, _as_a_copy, _as_an_edited_copy):
            for found in (each for batch, known in measured for each in find(ids, batch, known)):
                lengths = torch.where(lengths == UNKNOWN, found, lengths)
    return lengths, False


def _batches(calls: list[ModelCall]) -> Iterator[Batch]:
    """The ids that each call in progress was given, from the innermost call out."""
    labels, target_masks = (
        [call.inputs[name] for call in calls if call.inputs.get(name) is not None]
        for name in ("labels", "decoder_attention_mask")
    )
    for call in reversed(calls):
        for name, ids in call.inputs.items():
            if not name.endswith("input_ids") or not are_ids(ids):
                continue
            prefix = name.removesuffix("input_ids")
            layout = {key: call.inputs.get(prefix + key) for key in LAYOUT_KEYS}
            # A mask that the model has made for its decoder would count the last label too.
            if (prefix == "decoder_" or call.is_decoder) and not target_masks:
                mask = target_mask(ids, labels[-1] if labels else None, call.config)
                layout["attention_mask"] = layout["attention_mask"] if mask is None else mask
            layout = {key: value for key, value in layout.items() if value is not None}
            yield Batch(ids, layout, call.pad_id)


def _unknown(ids: Tensor) -> Tensor:
    return torch.full_like(ids, UNKNOWN, dtype=torch.long)


def _extent(tensor: Tensor) -> tuple[int, int, int]:
    """Its storage, and the offsets in it of its first element and of the one after its last."""
    span = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = int(tensor.storage_offset())
    return tensor.untyped_storage().data_ptr(), start, start + span + 1


def _as_a_view(ids: Tensor, batch: Batch, known: Tensor) -> Iterator[Tensor]:
    """A row, a slice or a transpose reads the same memory, so its lengths are the same view of the batch's."""
    (storage, start, end), (own_storage, own_start, own_end) = _extent(batch.ids), _extent(ids)
    if storage == own_storage and start <= own_start and own_end <= end:
        offsets = torch.arange(end - start, device=ids.device)
        by_offset = _unknown(offsets)
        by_offset[offsets.as_strided(batch.ids.shape, batch.ids.stride())] = known
        yield by_offset.as_strided(ids.shape, ids.stride(), own_start - start)


def _as_a_copy(ids: Tensor, batch: Batch, known: Tensor) -> Iterator[Tensor]:
    """Rows that equal rows of the batch, in any order. They may be time-major, padded further, or have a prefix."""
    tokens = batch.ids.shape[-1]
    rows, known = batch.ids.to(ids.device).reshape(-1, tokens), known.reshape(-1, tokens)

    def of_rows(wanted: Tensor) -> Tensor:
        is_equal = (wanted[:, None] == rows).all(-1, keepdim=True)
        return torch.where(is_equal, known, UNKNOWN).amax(1)

    def of_longer_rows(wanted: Tensor) -> Tensor:
        if wanted.shape[1] == tokens:
            return of_rows(wanted)
        start, end, added = of_rows(wanted[:, :tokens]), of_rows(wanted[:, -tokens:]), wanted[:, tokens:]
        only_pads_added = (added == (added[:, :1] if batch.pad_id is None else batch.pad_id)).all(-1, keepdim=True)
        padded = torch.cat([start, torch.zeros_like(added)], -1)
        prefixed = torch.cat([end.amax(-1, keepdim=True).expand_as(added), end], -1)
        return torch.where((start[:, :1] != UNKNOWN) & only_pads_added, padded, prefixed)

    if ids.shape[-1] >= tokens:
        yield of_longer_rows(ids.reshape(-1, ids.shape[-1])).view(ids.shape)
    if ids.dim() == 2 and len(ids) >= tokens:
        yield of_longer_rows(ids.T).T


def _as_an_edited_copy(ids: Tensor, batch: Batch, known: Tensor) -> Iterator[Tensor]:
    """The batch with some tokens replaced, such as those that stand for an image. Its padding must be in place."""
    if ids.shape == batch.ids.shape:
        has_the_padding = ((ids == batch.ids.to(ids.device)) | (known != 0)).all(-1, keepdim=True)
        yield torch.where(has_the_padding, known, UNKNOWN)
