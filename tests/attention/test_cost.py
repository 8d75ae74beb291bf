"""The adapter's cost, guarded by counts."""

import re
import sys
from collections import Counter
from contextlib import contextmanager

import pytest
import torch
from tiny import (
    IDS,
    assert_near,
    generate,
    gradients,
    logits,
    needs,
    pretend_trained,
    tiny_model,
    tokens,
    trained_adapter,
)
from torch.utils.flop_counter import FlopCounterMode

from trl_gqa_adapter.attention.maths import add_prompt_attention
from trl_gqa_adapter.parts.scale_maths import scaled


@contextmanager
def projection_calls(model):
    """Counts calls by (projection, number of tokens). A hook would turn the reuse in `generate` off."""
    calls = Counter()
    kinds = {module: name[-6] for name, module in model.named_modules() if re.search("[qkvo]_proj$", name)}

    def note(frame, event, _):
        if event == "call" and frame.f_code is torch.nn.Linear.forward.__code__ and frame.f_locals["self"] in kinds:
            calls[kinds[frame.f_locals["self"]], frame.f_locals["input"].shape[1]] += 1

    sys.setprofile(note)
    try:
        yield calls
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_each_projection_runs_once_on_the_input(model_type):
    model = trained_adapter(tiny_model(model_type))
    with projection_calls(model) as calls:
        logits(model)
    assert calls == {**{(kind, 12): 3 for kind in "qkvo"}, ("k", 5): 2, ("v", 5): 2}


def test_the_prompts_keys_are_made_once_for_each_generation(base):
    model = trained_adapter(base)
    with projection_calls(model) as calls:
        generate(model)
        assert calls["k", 5] == 2
        after_an_edit = generate(pretend_trained(model))
        assert calls["k", 5] == 4
    stepwise = IDS
    for _ in range(5):
        stepwise = torch.cat(
            [stepwise, logits(model, stepwise)[:, -1:].index_fill(-1, torch.tensor(2), -1e9).argmax(-1)], 1
        )
    assert torch.equal(after_an_edit, stepwise)
    assert all(gradient.any() for gradient in gradients(model).values())


@pytest.mark.parametrize("adapter_len", [10, 100])
@pytest.mark.parametrize("length", [20, 200])
def test_the_extra_flops_are_those_of_the_formula(base, adapter_len, length):
    def flops(model):
        with FlopCounterMode(display=False) as counter:
            logits(model, tokens(1, length))
        return counter.get_total_flops()

    two_projections, scores_and_mix = 2 * adapter_len * 64 * 16, 2 * length * adapter_len * 64
    extra = flops(trained_adapter(base, adapter_len=adapter_len, adapter_layers=1)) - flops(base)
    assert extra == 2 * (two_projections + scores_and_mix)


@needs("4.57", "an SDPA path that keeps the query's layout")
def test_nothing_of_the_inputs_size_is_kept_for_the_backward_pass():
    model, ids = trained_adapter(tiny_model(backend="sdpa")), tokens(2, 100)
    model.enable_input_require_grads()

    def large_tensors_kept():
        kept = {}

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: None):
            model(inputs_embeds=model.get_input_embeddings()(ids))
        return sum(tensor.numel() >= ids.numel() * 64 for tensor in kept.values())

    with model.disable_adapter():
        floor = large_tensors_kept()
    assert large_tensors_kept() == floor


def test_a_long_prompts_weights_are_not_kept_for_the_backward_pass(base):
    def bytes_kept(adapter_len):
        model, kept = trained_adapter(base, adapter_len=adapter_len), []
        with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
            model(input_ids=tokens(4, 200))
        return sum(tensor.numel() * tensor.element_size() for tensor in kept)

    assert bytes_kept(100) < 1.02 * bytes_kept(10)


@pytest.mark.parametrize("adapter_len", [10, 100])
def test_the_querys_gradient_comes_back_with_each_head_in_one_piece(adapter_len):
    """Adding a transposed one to the layer's own takes five times as long."""
    query = torch.randn(1, 50, 4, 16).transpose(1, 2).requires_grad_()
    keys, values = torch.randn(2, 4, adapter_len, 16)
    output = add_prompt_attention(torch.zeros(1, 50, 4, 16), query, keys, values, None)
    assert torch.autograd.grad(output.square().sum(), query)[0].stride(-1) == 1


@pytest.mark.parametrize(("rows", "rank", "has_products"), [(8, 1, False), (1000, 1, True), (8, 3, True)])
def test_a_small_rank_1_term_in_bf16_needs_no_matrix_product(rows, rank, has_products):
    shapes = (2, rows, 96), (2, rows, 80), (80,), (rank, 96), (rank, 80)
    tensors, direction = [torch.randn(shape).bfloat16().requires_grad_() for shape in shapes], torch.randn(shapes[1])
    with FlopCounterMode(display=False) as counter:
        actual = scaled(*tensors)
        actual_gradients = torch.autograd.grad(actual, tensors, direction)
    assert bool(counter.get_total_flops()) == has_products

    x, y, scale, down, up = exact = [tensor.float() for tensor in tensors]
    expected = y * (1 + scale) + x @ down.T @ up
    expected_gradients = torch.autograd.grad(expected, exact, direction)
    for ours, theirs in zip((actual, *actual_gradients), (expected, *expected_gradients), strict=True):
        assert_near(ours.float(), theirs, 0.02)
