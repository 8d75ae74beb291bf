"""Works out from a batch which tokens are real and how long each one's example is, without leaving the device."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

BLOCKING = -1e3  # an additive mask hides a token with less than this, and a position bias is far smaller
IGNORED_LABEL = -100
LAYOUT_KEYS = ("attention_mask", "position_ids", "cu_seq_lens_q")


def example_lengths(ids: Tensor, inputs: Mapping[str, Any]) -> Tensor | None:
    """For each of (rows, tokens), the length of its example, or 0 for padding. None if the mask does not fit."""
    rows, tokens = ids.shape
    if (read := _read_mask(inputs.get("attention_mask"), ids)) is None:
        return None
    labels, starts = read
    is_real = labels != 0
    columns = torch.arange(tokens, device=ids.device)
    previous = (columns * is_real).cummax(-1).values.roll(1, -1)  # the nearest real token to the left
    starts = starts | (labels != labels.gather(-1, previous))  # some collators number a row's examples in the mask

    positions = inputs.get("position_ids")
    if isinstance(positions, Tensor) and positions.dim() == 3 and len(positions) == 4:
        positions = positions[0]  # multimodal positions: the text's, then three of the image's
    if isinstance(positions, Tensor) and positions.shape in ((rows, tokens), (1, tokens)):
        positions = positions.to(ids.device).expand(rows, tokens)
        starts = starts | (positions <= positions.gather(-1, previous))

    boundaries = inputs.get("cu_seq_lens_q")
    if isinstance(boundaries, Tensor) and rows == 1:
        marks = torch.zeros(tokens + 1, dtype=torch.bool, device=ids.device)
        cuts = boundaries.flatten().to(ids.device, torch.long).clamp(max=tokens)
        starts = starts | marks.index_fill(0, cuts, True)[:tokens]

    example = (starts & is_real).cumsum(-1)
    counts = example.new_zeros(rows, tokens + 1).scatter_add(-1, example, is_real.long())
    return counts.gather(-1, example) * is_real


def target_mask(ids: Tensor, labels: object, config: object) -> Tensor | None:
    """The mask that a decoder is rarely given: it needs none, since a target's padding comes last."""
    pad, end = getattr(config, "pad_token_id", None), getattr(config, "eos_token_id", None)
    if isinstance(labels, Tensor) and labels.shape == ids.shape:
        is_used = labels.to(ids.device) != IGNORED_LABEL
    elif isinstance(pad, int):
        is_used = ids != pad
        if isinstance(end, int):  # shifting moved the last label into the first place of the padding
            is_used &= (ids != end) | torch.nn.functional.pad(is_used[..., 1:], (0, 1))
    else:
        return None
    is_used[..., 0] = True  # the start token, which may be the padding token
    return is_used.flip(-1).cumsum(-1).flip(-1).clamp(max=1)


def _read_mask(mask: object, ids: Tensor) -> tuple[Tensor, Tensor] | None:
    """Each token's entry in the mask, and whether the mask cuts it off from the token before."""
    rows, tokens = ids.shape
    no_cuts = torch.zeros_like(ids, dtype=torch.bool)
    if isinstance(mask, Mapping):  # one mask for each type of layer
        mask = next(iter(mask.values()), None)
    if not isinstance(mask, Tensor):
        return ~no_cuts, no_cuts
    if mask.dim() == 0 or mask.shape[-1] < tokens:
        return None
    mask = mask.to(ids.device)[..., -tokens:]  # earlier columns belong to a cache or a prefix
    if mask.numel() in (tokens, rows * tokens) and (mask.dim() < 3 or mask.shape[-2] != tokens or rows == tokens):
        entries = mask.reshape(-1, tokens).expand(rows, tokens)
        if not (mask.dtype == torch.bool or mask.is_floating_point()):
            return entries, no_cuts
        is_set = _is_set(entries, entries)
        return is_set ^ _marks_the_real_tokens(~is_set, ids), no_cuts
    square = mask[:, 0] if mask.dim() == 4 else mask
    if square.dim() > 3 or square.shape[-2] != tokens or square.numel() not in (tokens**2, rows * tokens**2):
        return None
    diagonals = [square.expand(rows, tokens, tokens).diagonal(offset, -2, -1) for offset in (0, -1, 1)]
    itself, the_one_before, the_one_after = (_is_set(each, torch.cat(diagonals, -1)) for each in diagonals)
    hides_the_future = the_one_after.all() & ~itself[:, 1:].all()
    set_means_hidden = hides_the_future | _marks_the_real_tokens(~itself, ids)
    return itself ^ set_means_hidden, torch.cat([no_cuts[:, :1], ~(the_one_before ^ set_means_hidden)], -1)


def _is_set(entries: Tensor, sample: Tensor) -> Tensor:
    """A mask of floats is added to the scores if it has a negative entry, and is otherwise made of 0 and 1."""
    if not entries.is_floating_point():
        return entries != 0
    return torch.where((sample < 0).any(), entries > BLOCKING, entries != 0)


def _marks_the_real_tokens(is_padding: Tensor, ids: Tensor) -> Tensor:
    """Whether a mask was read the wrong way round. Padding is one token over and over, and text is not."""

    def varies(where: Tensor) -> Tensor:
        return ((ids != ids.masked_fill(~where, -1).amax()) & where).any()

    return is_padding.all() | (varies(is_padding) & ~varies(~is_padding) & (is_padding.sum(-1) > 1).all())
