"""The adapter's cost, guarded by counts."""

from collections import Counter
from contextlib import contextmanager

import pytest
import torch
from tiny import (
    IDS,
    assert_near,
    enable_checkpointing,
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

cuts_backward = needs("4.35", "a checkpoint function that can be wrapped")
both_kinds = pytest.mark.parametrize("reentrant", [True, False])


@contextmanager
def projection_calls(model):
    """Counts calls by (projection, number of tokens)."""
    calls = Counter()
    for name, module in model.named_modules():
        if name.endswith(("q_proj", "k_proj", "v_proj", "o_proj")):
            module.register_forward_hook(lambda _, args, out, kind=name[-6]: calls.update([(kind, out.shape[1])]))
    yield calls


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


@contextmanager
def layers_that_run_backward(model):
    ran = set()

    def watch(index, output):
        if output.requires_grad:
            output.register_hook(lambda _: ran.add(index))

    for index, layer in enumerate(model.get_base_model().model.layers):
        layer.mlp.register_forward_hook(lambda module, args, output, index=index: watch(index, output))
    yield ran


def top_half(**options):
    return trained_adapter(tiny_model(num_hidden_layers=4), **options).train()


@pytest.mark.parametrize("reentrant", [pytest.param(kind, marks=cuts_backward) for kind in (True, False)] + [None])
def test_the_backward_pass_stops_at_the_lowest_adapter(reentrant):
    model = top_half()
    expected = gradients(model)
    model.enable_input_require_grads() if reentrant is None else enable_checkpointing(model, reentrant)
    with layers_that_run_backward(model) as ran:
        assert_near(gradients(model), expected)
    assert ran == {2, 3}


@both_kinds
@pytest.mark.parametrize(
    ("name", "lowest"), [("embed_tokens", 0), pytest.param("layers.1.mlp.up_proj", 1, marks=cuts_backward)]
)
def test_gradients_reach_what_trains_below(reentrant, name, lowest):
    model = top_half(modules_to_save=[name])
    expected = gradients(model)
    enable_checkpointing(model, reentrant)
    with layers_that_run_backward(model) as ran:
        assert_near(gradients(model), expected)
    assert min(ran) == lowest


@both_kinds
def test_gradients_reach_the_users_inputs_embeds(reentrant):
    def input_gradient():
        embeddings = model.get_input_embeddings()(IDS).requires_grad_()
        gradients(model, inputs_embeds=embeddings)
        return embeddings.grad

    model = top_half()
    expected = input_gradient()
    enable_checkpointing(model, reentrant)
    assert_near(input_gradient(), expected)


@both_kinds
@pytest.mark.parametrize("where", ["embed_tokens", "layers.0", "layers.1.mlp"])
def test_gradients_reach_a_tensor_that_a_users_hook_brings_in(reentrant, where):
    model, steering = top_half(), torch.zeros(64, requires_grad=True)
    module = model.get_base_model().model.get_submodule(where)
    module.register_forward_hook(
        lambda _, args, out: out + steering if torch.is_tensor(out) else (out[0] + steering, *out[1:])
    )
    gradients(model)
    expected, steering.grad = steering.grad, None
    enable_checkpointing(model, reentrant)
    gradients(model)
    assert_near(steering.grad, expected)


def test_another_librarys_reentrant_checkpoints_keep_their_gradients():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper

    model = top_half()
    expected = gradients(model, input_ids=IDS, use_cache=False)
    model.enable_input_require_grads()
    for layer in model.get_base_model().model.layers[1:]:
        layer.mlp = checkpoint_wrapper(layer.mlp, CheckpointImpl.REENTRANT)
    assert_near(gradients(model, input_ids=IDS, use_cache=False), expected)
