"""An adapter on a module that is not called stops the pass, and nothing else does."""

import copy
import threading

import peft
import pytest
import torch
from family_models import family_model
from tiny import (
    IDS,
    assert_near,
    enable_checkpointing,
    generate,
    gradients,
    logits,
    lora_config,
    needs,
    prompt_config,
    since,
    tiny_model,
    trained_adapter,
    v2_config,
)
from torch import nn

from trl_gqa_adapter import SeamError


def reading_its_weight(projection):
    return lambda x: x @ projection.weight.T


def fuse_the_mlp(layer):
    mlp = layer.mlp
    mlp.forward = lambda x: mlp.down_proj(mlp.act_fn(mlp.gate_proj(x)) * reading_its_weight(mlp.up_proj)(x))


def layers_of(model):
    return model.get_base_model().model.layers


@pytest.mark.parametrize("adapter_layers", [0, 2])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_fused_kernel_is_named_at_the_pass_that_first_uses_it(base, adapter_layers, reentrant):
    model = trained_adapter(base, v2_config(adapter_layers=adapter_layers)).train()
    if reentrant is not None:
        enable_checkpointing(model, reentrant)
    gradients(model)
    fuse_the_mlp(layers_of(model)[1])
    for action in (gradients, logits, generate, lambda each: each.get_base_model().model(input_ids=IDS)):
        with pytest.raises(SeamError, match="mlp.up_proj of layer 1 .* fused kernel"):
            action(model)
    with model.disable_adapter():
        assert_near(logits(model.eval()), logits(base))
    del layers_of(model)[1].mlp.forward
    gradients(model.train())


def test_a_projection_that_was_replaced(base):
    model = trained_adapter(base, v2_config())
    layers_of(model)[2].mlp.down_proj = nn.Linear(48, 64, bias=False)
    with pytest.raises(SeamError, match="mlp.down_proj of layer 2 .* replaced .* fp8"):
        logits(model)


@needs("4.57", "Qwen 3")
def test_a_norm_that_runs_on_the_prompt_alone():
    model = trained_adapter(family_model("qwen3"), v2_config())
    attention = layers_of(model)[2].self_attn
    norm, forward = attention.k_norm, attention.forward

    def with_a_fused_norm(*args, **kwargs):
        attention._modules["k_norm"] = norm.forward  # which skips its hooks
        try:
            return forward(*args, **kwargs)
        finally:
            attention._modules["k_norm"] = norm

    attention.forward = with_a_fused_norm
    with pytest.raises(SeamError, match="k_norm of layer 2"):
        logits(model)


@pytest.mark.parametrize("make_config", [prompt_config, v2_config])
def test_decoding_that_calls_neither_the_decoder_nor_its_layers(base, make_config):
    model = trained_adapter(base, make_config())
    inner = model.get_base_model()
    inner.forward = lambda input_ids, **_: inner.lm_head(inner.model.embed_tokens(input_ids))
    with pytest.raises(SeamError, match="took no part.*deepcopy"):
        model(input_ids=IDS)


@needs("0.7", "V2 under a LoRA", peft)
def test_under_a_lora(base):
    model = peft.get_peft_model(trained_adapter(base, v2_config()), lora_config())
    fuse_the_mlp(layers_of(model)[0])
    with pytest.raises(SeamError, match="up_proj of layer 0"):
        logits(model)


@needs("4.57", "compiling a checkpoint as one graph")
@pytest.mark.parametrize("way", ["whole", "checkpointed", "layer_by_layer", "with_a_break"])
def test_compiled(way):
    def compiled(model):
        torch.compiler.reset()
        if way == "checkpointed":
            if since("5.0"):
                pytest.skip("the bare model's checkpoints do not compile as one graph here")
            enable_checkpointing(model, reentrant=False)
            model.disable_input_require_grads()
        if way == "with_a_break":
            layers_of(model)[0].mlp.act_fn.forward = torch.compiler.disable(torch.nn.functional.silu)
        for each in layers_of(model) if way == "layer_by_layer" else [model]:
            each.compile(backend="aot_eager", fullgraph=way != "with_a_break")
        return model

    depth = 12 if way == "layer_by_layer" else 3  # more than torch would compile, if each needed its own graph
    model = trained_adapter(tiny_model(num_hidden_layers=depth), v2_config(adapter_layers=depth)).train()
    inputs = {"input_ids": IDS, "use_cache": False}
    expected, fused, model = gradients(model, **inputs), copy.deepcopy(model), compiled(model)
    for _ in range(2):
        assert_near(gradients(model, **inputs), expected, 1e-3)
    fuse_the_mlp(layers_of(fused)[1])
    with pytest.raises((SeamError, torch._dynamo.exc.Unsupported), match="up_proj of layer 1"):
        gradients(compiled(fused), **inputs)


@needs("4.57", "OPT's dispatch")
def test_layers_that_the_model_itself_skips():
    model = trained_adapter(family_model("opt", layerdrop=0.5, ffn_dim=16, word_embed_proj_dim=64), v2_config())
    assert len({logits(model.train()).sum().item() for _ in range(8)}) > 1
    early_exit = trained_adapter(family_model("llama"), v2_config())
    greedy = {"input_ids": IDS[:1], "max_new_tokens": 6, "do_sample": False}  # 4.57 takes no least length with it
    assert torch.equal(early_exit.generate(**greedy, assistant_early_exit=1), early_exit.generate(**greedy))


def test_a_pass_in_another_thread_does_not_count(base):
    model = trained_adapter(base, v2_config())
    expected, own = logits(model), threading.current_thread()

    def begin_another_pass(*_):
        if threading.current_thread() is own:
            (thread := threading.Thread(target=model.get_base_model().model, kwargs={"input_ids": IDS})).start()
            thread.join()

    layers_of(model)[1].register_forward_hook(begin_another_pass)
    assert torch.equal(logits(model), expected)
    fuse_the_mlp(layers_of(model)[0])
    fused, mlp = layers_of(model)[0].mlp.forward, layers_of(model)[0].mlp
    mlp.forward = lambda x: fused(x) if threading.current_thread() is own else type(mlp).forward(mlp, x)
    with pytest.raises(SeamError, match="up_proj of layer 0"):
        logits(model)
