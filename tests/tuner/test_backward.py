"""The backward pass stops at the lowest layer that trains, unless someone could miss a gradient or a hook."""

import functools

import peft
import pytest
import torch
from family_models import family_model
from tiny import (
    IDS,
    assert_near,
    enable_checkpointing,
    gradients,
    needs,
    pretend_trained,
    prompt_config,
    tiny_model,
    trained_adapter,
    v2_config,
)
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.utils._python_dispatch import TorchDispatchMode
from training import plain_trainer

from trl_gqa_adapter import NEFTuneCallback

cuts_backward = needs("4.35", "a checkpoint function that can be wrapped")
both_kinds = pytest.mark.parametrize("reentrant", [True, False])
every_kind = pytest.mark.parametrize("reentrant", [True, False, None])


class BackwardCount(TorchDispatchMode):
    """Counts the layers that run backward. A hook on them would itself keep the backward pass whole."""

    layers = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.layers += operator.__name__.startswith(("silu_backward", "gelu_backward"))
        return operator(*args, **(kwargs or {}))


def ask_for_input_gradients(model, reentrant):
    model.enable_input_require_grads() if reentrant is None else enable_checkpointing(model, reentrant)


def top_half(**options):
    return trained_adapter(tiny_model(num_hidden_layers=4), **options).train()


@pytest.mark.parametrize("reentrant", [pytest.param(kind, marks=cuts_backward) for kind in (True, False)] + [None])
def test_the_backward_pass_stops_at_the_lowest_adapter(reentrant):
    model = top_half()
    expected = gradients(model)
    ask_for_input_gradients(model, reentrant)
    with BackwardCount() as count:
        assert_near(gradients(model), expected)
    assert count.layers == 2


@both_kinds
@pytest.mark.parametrize(
    ("name", "lowest"), [("embed_tokens", 0), pytest.param("layers.1.mlp.gate_proj", 1, marks=cuts_backward)]
)
def test_gradients_reach_what_trains_below(reentrant, name, lowest):
    model = top_half(modules_to_save=[name])
    expected = gradients(model)
    enable_checkpointing(model, reentrant)
    with BackwardCount() as count:
        assert_near(gradients(model), expected)
    assert count.layers == 4 - lowest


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


@pytest.mark.parametrize("whole_layers", [False, True])
def test_another_librarys_reentrant_checkpoints_keep_their_gradients(whole_layers):
    model = top_half()
    expected = gradients(model, input_ids=IDS, use_cache=False)
    model.enable_input_require_grads()
    layers = model.get_base_model().model.layers
    for index in (1, 2, 3):
        if whole_layers:
            layers[index] = checkpoint_wrapper(layers[index], CheckpointImpl.REENTRANT)
        else:
            layers[index].mlp = checkpoint_wrapper(layers[index].mlp, CheckpointImpl.REENTRANT)
    found = gradients(model, input_ids=IDS, use_cache=False)  # under other names, if their layers are wrapped
    assert_near(dict(zip(expected, found.values(), strict=True)), expected)


def before_the_first_layer(backbone, vector):
    backbone.layers[0].register_forward_pre_hook(lambda _, args: (args[0] + vector, *args[1:]))


def before_the_backbone(backbone, vector):
    def embed(module, args, kwargs):
        return args, {**kwargs, "input_ids": None, "inputs_embeds": module.embed_tokens(IDS) + vector}

    backbone.register_forward_pre_hook(embed, with_kwargs=True)


def in_a_replaced_forward(backbone, vector):
    forward = backbone.embed_tokens.forward
    backbone.embed_tokens.forward = functools.wraps(forward)(lambda ids: forward(ids) + vector)


@every_kind
@pytest.mark.parametrize("comes_first", [True, False])
@pytest.mark.parametrize("bring_in", [before_the_first_layer, before_the_backbone, in_a_replaced_forward])
def test_a_vector_below_the_first_layer_gets_its_gradient(bring_in, comes_first, reentrant):
    base, vector = tiny_model(num_hidden_layers=4).requires_grad_(False), torch.zeros(64, requires_grad=True)
    embeddings = base.get_input_embeddings()(IDS) + vector
    (expected,) = torch.autograd.grad(
        trained_adapter(base, adapter_len=2)(inputs_embeds=embeddings, labels=IDS).loss, vector
    )
    base = tiny_model(num_hidden_layers=4)
    if comes_first:
        bring_in(base.model, vector)
    model = pretend_trained(peft.get_peft_model(base, prompt_config(adapter_len=2))).train()
    if not comes_first:
        bring_in(base.model, vector)
    ask_for_input_gradients(model, reentrant)
    gradients(model)
    assert_near(vector.grad, expected)


@every_kind
@pytest.mark.parametrize("where", ["embed_tokens", "layers.0.mlp", "layers.2.input_layernorm"])
@pytest.mark.parametrize("kind", ["tensor hook", "backward hook", "global hook"])
def test_a_hook_that_reads_a_gradient_gets_it(kind, where, reentrant):
    model, seen = top_half(), []
    module = model.get_base_model().model.get_submodule(where)
    ask_for_input_gradients(model, reentrant)

    def watch(each, args, output):
        if each is module and output.requires_grad:
            output.register_hook(seen.append)

    if kind == "backward hook":
        module = module if where != "embed_tokens" else model.get_base_model().model.layers[0].input_layernorm
        handle = module.register_full_backward_hook(lambda _, inputs, outputs: seen.append(outputs[0]))
    elif kind == "global hook":  # it runs before the hook that makes the embeddings require a gradient
        module = module if where != "embed_tokens" else model.get_base_model().model.layers[0].input_layernorm
        handle = torch.nn.modules.module.register_module_forward_hook(watch)
    else:
        handle = module.register_forward_hook(watch)
    with handle:
        gradients(model)
    assert len(seen) == 1 and seen[0].any()


def test_hidden_states_that_the_config_asks_for_keep_their_gradients():
    model = trained_adapter(tiny_model(num_hidden_layers=4, output_hidden_states=True)).train()
    model.enable_input_require_grads()
    output = model.get_base_model()(input_ids=IDS, labels=IDS)
    assert torch.autograd.grad(output.loss, output.hidden_states[1])[0].any()


@cuts_backward
def test_the_cut_holds_in_a_trainer_with_neftune_and_a_hook_on_an_upper_layer(tmp_path):
    model = top_half()
    model.get_base_model().model.layers[3].register_forward_hook(lambda *_: None)
    trainer = plain_trainer(model, tmp_path, [NEFTuneCallback], max_steps=1, gradient_checkpointing=True)
    with BackwardCount() as count:
        trainer.train()
    assert count.layers == 2


@needs("4.57", "these families")
@pytest.mark.parametrize("model_type", ["gemma", "gemma2", "gemma3", "phi3", "qwen3", "olmo2"])
def test_the_cut_holds_on_other_families(model_type):
    model = trained_adapter(family_model(model_type), adapter_layers=1).train()
    enable_checkpointing(model, reentrant=False)
    with BackwardCount() as count:
        gradients(model, input_ids=IDS, **({"token_type_ids": 0 * IDS} if model_type == "gemma3" else {}))
    assert count.layers == 1


@needs("4.57", "TRL's activation offloading")
@pytest.mark.parametrize("make_config", [prompt_config, v2_config])
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "granite", "olmo2"])
def test_the_backward_pass_takes_back_every_saved_tensor(model_type, make_config):
    """TRL's activation offloading keeps each one until then, and starts afresh only when it has none left."""
    model, kept = trained_adapter(family_model(model_type), make_config()).train(), {}
    model.enable_input_require_grads()

    def keep(tensor):
        kept[key := object()] = tensor.detach()
        return key

    with torch.autograd.graph.saved_tensors_hooks(keep, kept.pop):
        assert all(gradient.any() for gradient in gradients(model).values())
    assert not kept
