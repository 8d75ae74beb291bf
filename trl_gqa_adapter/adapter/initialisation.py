"""A new adapter's values, scales, dtype and device. docs/learning.md has the measurements behind the numbers."""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from trl_gqa_adapter.adapter.base_weights import compute_dtype, execution_device, input_unit, projection_matrix
from trl_gqa_adapter.adapter.config import LlamaAdapterConfig
from trl_gqa_adapter.adapter.plan import Plan
from trl_gqa_adapter.adapter.prompt import GatedPrompt

# The sizes of a shaped prompt's keys and values, against those of the random draw that it is made from.
KEY_GAIN = 5.0
VALUE_GAIN = 0.25  # not zero: with zero values and a zero gate, neither would get a gradient

# True while an adapter is built only to be overwritten from a file, which should not wait for the shaping.
is_loading = ContextVar("is_loading", default=False)


def new_prompt(plan: Plan, index: int) -> GatedPrompt:
    config, shapes, attention = plan.config, plan.shapes(index), plan.attentions[index]
    dtype = torch.promote_types(compute_dtype(plan.decoder.owner), torch.float32)
    device = execution_device(attention)
    prompt = torch.randn(shapes["adaption_prompt"], dtype=dtype, device=device)
    gate = torch.zeros(shapes["adaption_gate"], dtype=dtype, device=device)
    if not isinstance(config, LlamaAdapterConfig):
        return GatedPrompt(prompt, gate, 1.0, 1.0)
    unit = input_unit(plan.decoder.layers[index], prompt.shape[-1])
    if not is_loading.get():
        prompt = _shaped(prompt, attention)
    return GatedPrompt(prompt * (unit * config.prompt_std), gate, unit * config.prompt_scale, config.gate_scale)


def _shaped(draw: Tensor, attention: Any) -> Tensor:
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
    silent_rows = torch.cat([to_values, to_keys[turns_fast]])
    if len(silent_rows) >= width:
        return draw
    with torch.autocast("cuda" if draw.is_cuda else "cpu", enabled=False):
        keys_only = _strongest_keys(draw[0], to_keys, silent_rows)
        gain = KEY_GAIN * (draw @ to_keys.T).norm() / (keys_only @ to_keys.T).norm()
        shaped: Tensor = gain * keys_only + VALUE_GAIN * draw
        # Not so where the keys are tied to the values, or on an FSDP rank whose weights are yet to arrive.
        is_fainter = (shaped @ to_values.T).norm() < (draw @ to_values.T).norm()
    return shaped if is_fainter else draw


def _strongest_keys(draw: Tensor, to_keys: Tensor, silent_rows: Tensor) -> Tensor:
    """Vectors that `silent_rows` map to zero, leaning towards the directions that `to_keys` amplifies most."""
    rows = torch.nn.functional.normalize(silent_rows, dim=1)
    gram = (rows @ rows.T).cpu()  # not every accelerator has a solver
    gram.diagonal().add_(1e-4)  # the rows need not be independent
    factors, pivots, _ = torch.linalg.lu_factor_ex(gram)

    def silenced(vectors: Tensor) -> Tensor:
        shares: Tensor = torch.linalg.lu_solve(factors, pivots, (rows @ vectors.T).cpu())
        return vectors - shares.to(rows).T @ rows

    return silenced(silenced(draw) @ to_keys.T @ to_keys)
