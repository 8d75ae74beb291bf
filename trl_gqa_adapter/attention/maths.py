"""The adaption prompt's term, gate * softmax(query @ keys^T * scaling) @ values, in plain torch.

Shapes: B batch, T tokens, H query heads, K key/value heads, P prompt tokens, D head width.
"""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from trl_gqa_adapter.compat import is_compiling

LONG_PROMPT = 32  # in tokens. A softmax over a shorter last axis does not vectorise.


def fold_prompt(
    keys: Tensor, values: Tensor, gate: Tensor, heads: int, dtype: torch.dtype, scaling: float
) -> tuple[Tensor, Tensor]:
    """Do once, on the few prompt tokens, all the work that does not depend on the input.

    Takes keys and values of (K, P, D) and a gate of (1,) or (H,). Returns scaled keys and gated values, each of
    (K, P, D) or (H, P, D).
    """
    keys = (keys * scaling).to(dtype)
    # Grouping the queries copies them, and a backward pass would keep the copy. Repeating P keys costs far less.
    if torch.is_grad_enabled() or len(gate) > 1:
        group = heads // len(keys)
        keys, values = keys.repeat_interleave(group, dim=0), values.repeat_interleave(group, dim=0)
    return keys.contiguous(), (values * gate.view(-1, 1, 1)).to(dtype).contiguous()


def add_prompt_attention(output: Tensor, query: Tensor, keys: Tensor, values: Tensor, softcap: float | None) -> Tensor:
    """Add the term for a query of (B, H, T, D) to an output that is laid out as (B, T, H, D)."""
    batch, heads, tokens, width = query.shape
    if not is_compiling() and batch * tokens == 1 and softcap is None and not torch.is_grad_enabled():
        # For one token, starting operations is the whole cost. On more, a CPU's fused kernel is the slower way.
        grouped = query.reshape(1, keys.shape[0], -1, width)
        term = scaled_dot_product_attention(grouped, keys.unsqueeze(0), values.unsqueeze(0), scale=1.0)
        return output + term.reshape_as(output).type_as(output)
    queries = query.transpose(0, 1).reshape(len(keys), -1, width)  # with H sets of keys, a view of what q_proj wrote
    if keys.shape[1] >= max(LONG_PROMPT, width) and torch.is_grad_enabled():
        # Weights as large as the query are worked out again for the backward pass, not kept for it.
        term = checkpoint(_attend, queries, keys, values, softcap, use_reentrant=False, preserve_rng_state=False)
    else:
        term = _attend(queries, keys, values, softcap)
    term = term.view(heads, -1, values.shape[-1]).transpose(0, 1)  # (B * T, H, D)
    return (output.reshape(term.shape) + term.to(output.dtype)).reshape(output.shape)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, softcap: float | None) -> Tensor:
    scores = torch.bmm(queries, keys.mT)  # the other way round, the query's gradient comes back transposed
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    # Given no dtype, autocast on a GPU would keep the weights a second time, in fp32.
    if keys.shape[1] < LONG_PROMPT:
        return torch.bmm(scores.mT.softmax(1, dtype=scores.dtype).mT, values)
    return torch.bmm(scores.softmax(2, dtype=scores.dtype), values)
