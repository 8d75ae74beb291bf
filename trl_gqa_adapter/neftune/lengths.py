"""Works out from a batch which tokens are real and how long each one's example is, without leaving the device."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def example_lengths(inputs: Mapping[str, Any], rows: int, tokens: int, device: torch.device) -> Tensor:
    """For each of (rows, tokens), the length of the example that it belongs to, or 0 for masked padding."""
    labels, starts = _read_mask(inputs.get("attention_mask"), rows, tokens, device)
    is_real = labels != 0
    columns = torch.arange(tokens, device=device)
    previous = (columns * is_real).cummax(-1).values.roll(1, -1)  # the nearest real token to the left
    starts = starts | (labels != labels.gather(-1, previous))  # some collators number a row's examples in the mask

    positions = inputs.get("position_ids")
    if isinstance(positions, Tensor) and positions.dim() == 3 and len(positions) == 4:
        positions = positions[0]  # multimodal positions: the text's, then three of the image's
    if isinstance(positions, Tensor) and positions.dim() == 2 and positions.shape[-1] == tokens:
        positions = positions.to(device).expand(rows, tokens)
        starts = starts | (positions <= positions.gather(-1, previous))

    boundaries = inputs.get("cu_seq_lens_q")
    if isinstance(boundaries, Tensor) and rows == 1:
        marks = torch.zeros(tokens + 1, dtype=torch.bool, device=device)
        starts = starts | marks.index_fill(0, boundaries.flatten().to(device, torch.long), True)[:tokens]

    example = (starts & is_real).cumsum(-1)
    counts = example.new_zeros(rows, tokens + 1).scatter_add(-1, example, is_real.long())
    return counts.gather(-1, example) * is_real


def _read_mask(mask: Any, rows: int, tokens: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each token's entry in the mask, and whether the mask cuts it off from the token before."""
    starts = torch.zeros(rows, tokens, dtype=torch.bool, device=device)
    if isinstance(mask, Mapping):  # one mask for each type of layer
        mask = next(iter(mask.values()))
    if not isinstance(mask, Tensor):
        return ~starts, starts
    if mask.shape[-1] < tokens:
        raise ValueError(f"NEFTune cannot match an attention_mask of {tuple(mask.shape)} to rows of {tokens} tokens.")
    mask = mask.to(device)[..., -tokens:]  # earlier columns belong to a cache or a prefix
    if mask.dim() < 3 or (mask.dim() == 3 and mask.numel() == rows * tokens):
        return mask.reshape(-1, tokens).expand(rows, tokens), starts
    square = (mask[:, 0] if mask.dim() == 4 else mask).expand(rows, tokens, tokens)
    itself, the_one_before = (square.diagonal(offset, -2, -1) for offset in (0, -1))
    if mask.is_floating_point():  # added to the scores, so 0 lets a token through
        itself, the_one_before = itself == 0, the_one_before == 0
    starts[:, 1:] = ~the_one_before.bool()
    return itself.bool(), starts
