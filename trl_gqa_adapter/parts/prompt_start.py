"""Shapes a new prompt from the base's weights."""

import torch
from torch import Tensor, nn

from trl_gqa_adapter.models.base_weights import projection_matrix

# The sizes of a shaped prompt's keys and values, against those of the random draw that it is made from. On GSM8K, such
# a start gives a loss 3% below the draw's. Keys fitted to real queries, which need data, do no better.
KEY_GAIN = 5.0
VALUE_GAIN = 0.25  # not zero: with zero values and a zero gate, neither would get a gradient


def with_strong_keys(draw: Tensor, attention: nn.Module) -> Tensor:
    """Give a random prompt strong keys and faint values, as LoRA starts with a random A and a zero B.

    Strong keys send different tokens to different prompt entries from the first step, while random values are noise
    that training must undo. One vector makes both, but grouped-query attention has fewer values than inputs, so some
    directions reach the keys alone. Where there are none, or the weights cannot be read, the draw stays as it is.
    """
    to_keys, to_values = projection_matrix(attention, "k_proj"), projection_matrix(attention, "v_proj")
    head_width, width = getattr(attention, "head_dim", None), draw.shape[-1]
    if to_keys is None or to_values is None or not head_width or {to_keys.shape[1], to_values.shape[1]} != {width}:
        return draw
    to_keys, to_values = to_keys.to(draw), to_values.to(draw)
    # Llama's rotation turns these channels of a query fastest, so a key in them would read position, not content.
    turns_fast = torch.arange(len(to_keys), device=draw.device) % (head_width / 2) < head_width / 4
    rows_to_zero = torch.cat([to_values, to_keys[turns_fast]])
    if len(rows_to_zero) >= width:
        return draw
    with torch.autocast("cuda" if draw.is_cuda else "cpu", enabled=False):
        keys_only = _strongest_keys(draw[0], to_keys, rows_to_zero)
        gain = KEY_GAIN * (draw @ to_keys.T).norm() / (keys_only @ to_keys.T).norm()
        shaped: Tensor = gain * keys_only + VALUE_GAIN * draw
        # Not so where the keys are tied to the values, or on an FSDP rank whose weights are yet to arrive.
        is_fainter = (shaped @ to_values.T).norm() < (draw @ to_values.T).norm()
    return shaped if is_fainter else draw


def _strongest_keys(draw: Tensor, to_keys: Tensor, rows_to_zero: Tensor) -> Tensor:
    """Vectors that `rows_to_zero` map to zero, leaning towards the directions that `to_keys` amplifies most."""
    rows = torch.nn.functional.normalize(rows_to_zero, dim=1)
    gram = (rows @ rows.T).cpu()  # not every accelerator has a solver
    gram.diagonal().add_(1e-4)  # the rows need not be independent
    factors, pivots, _ = torch.linalg.lu_factor_ex(gram)

    def zeroed(vectors: Tensor) -> Tensor:
        shares: Tensor = torch.linalg.lu_solve(factors, pivots, (rows @ vectors.T).cpu())
        return vectors - shares.to(rows).T @ rows

    return zeroed(zeroed(draw) @ to_keys.T @ to_keys)
