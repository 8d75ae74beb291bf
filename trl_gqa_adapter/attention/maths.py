"""The adaption prompt's term, gate * softmax(query @ keys^T * scale) @ values, in plain torch.

Shapes: B batch, T tokens, H query heads, K key/value heads, P prompt tokens, D head width.
"""

import torch
from torch import Tensor


def fold_prompt(keys: Tensor, values: Tensor, gate: Tensor, query: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Do once, on the few prompt tokens, all the work that does not depend on the input.

    Takes keys and values of (K, P, D) and a gate of (1,) or (H,). Returns scaled keys and gated values, each of
    (K, P, D) or (H, P, D).
    """
    keys, values = keys * scale, values.to(torch.promote_types(values.dtype, gate.dtype))
    # Grouping the queries copies them, and a backward pass would keep the copy. Repeating P keys costs far less.
    if torch.is_grad_enabled() or len(gate) > 1:
        group = query.shape[1] // len(keys)
        keys, values = keys.repeat_interleave(group, dim=0), values.repeat_interleave(group, dim=0)
    return keys.to(query.dtype), (values * gate[:, None, None]).to(query.dtype)


def add_prompt_attention(output: Tensor, query: Tensor, keys: Tensor, values: Tensor, softcap: float | None) -> Tensor:
    """Add the term for a query of (B, H, T, D) to an output that is laid out as (B, T, H, D)."""
    _, heads, _, width = query.shape
    queries = query.transpose(0, 1).reshape(len(keys), -1, width)  # with H sets of keys, a view of what q_proj wrote
    scores = torch.bmm(keys, queries.mT)  # P in the middle: a softmax over so short a last axis would not vectorise
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    term = torch.bmm(scores.softmax(dim=1).mT, values)
    term = term.view(heads, -1, values.shape[-1]).transpose(0, 1)  # (B * T, H, D)
    return (output.reshape(term.shape) + term.to(output.dtype)).reshape(output.shape)
