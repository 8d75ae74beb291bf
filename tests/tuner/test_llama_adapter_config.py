"""LlamaAdapterConfig: its defaults, and step sizes that live in the parameters."""

import copy

import peft
import pytest
import torch
from tiny import (
    assert_near,
    gradients,
    logits,
    new_adapter,
    prompt_config,
    save,
    saved_prompts,
    tiny_model,
    trainable,
    trained_adapter,
    v2_config,
)
from training import assert_same, snapshot

from trl_gqa_adapter import AdapterError, LlamaAdapterConfig, SeamError, unpatch


def adam_steps(model, steps, rate=1e-4):
    optimizer = torch.optim.AdamW(trainable(model).values(), lr=rate, weight_decay=0.0, eps=1e-12)
    for _ in range(steps):
        gradients(model)
        optimizer.step()


@pytest.mark.parametrize(("depth", "layers"), [(5, [2, 3, 4]), (2, [1])])
def test_defaults(depth, layers):
    base = tiny_model(num_hidden_layers=depth)
    model = new_adapter(base, LlamaAdapterConfig(task_type="CAUSAL_LM"))
    shapes = {index: (prompt.shape, gate.shape) for index, (prompt, gate) in saved_prompts(model).items()}
    assert shapes == dict.fromkeys(layers, ((1, 10, 64), (1,)))
    assert torch.equal(logits(model), logits(base))


def test_a_step_moves_the_saved_values_by_their_scales(base):
    model = trained_adapter(base, LlamaAdapterConfig(prompt_scale=4, gate_scale=64))
    before = saved_prompts(model)[2]
    adam_steps(model, 1)
    moved = [
        (after - start).abs().median().item() for after, start in zip(saved_prompts(model)[2], before, strict=True)
    ]
    assert moved == pytest.approx([4e-4, 64e-4], rel=0.01)


def test_training_does_not_depend_on_how_a_model_splits_gain_between_norm_and_projections(base):
    rescaled = copy.deepcopy(base)
    for layer in rescaled.model.layers:
        layer.input_layernorm.weight.data *= 8
        for name in ("q_proj", "k_proj", "v_proj"):
            getattr(layer.self_attn, name).weight.data /= 8
    results = []
    for model in (base, rescaled):
        torch.manual_seed(0)
        adam_steps(adapted := new_adapter(model, LlamaAdapterConfig()), 5, rate=1e-3)
        results.append(logits(adapted) - logits(model))
    assert_near(*results, 1e-3)


@pytest.mark.parametrize("task_type", [None, "CAUSAL_LM"])
def test_reloading_keeps_the_parametrisation(base, tmp_path, task_type):
    model = trained_adapter(base, LlamaAdapterConfig(prompt_scale=4, gate_scale=2, task_type=task_type))
    reloaded = peft.PeftModel.from_pretrained(base, save(model, tmp_path), is_trainable=True)
    assert isinstance(reloaded.peft_config["default"], LlamaAdapterConfig)
    for each in (model, reloaded):
        adam_steps(each.eval(), 2)
    assert_same(snapshot(reloaded), snapshot(model))


@pytest.mark.parametrize(
    ("field", "value"),
    [("gate", "head"), ("gate_scale", 30), ("prompt_scale", 0), ("prompt_std", -1), ("prompt_scale", 2.0**200)],
)
def test_a_bad_field_is_named(field, value):
    with pytest.raises(AdapterError, match=field):
        LlamaAdapterConfig(**{field: value})


def test_stock_peft_never_trains_it(base):
    unpatch()
    with pytest.raises(SeamError, match="trl_gqa_adapter.auto"):
        new_adapter(base, LlamaAdapterConfig(adapter_layers=1, task_type="CAUSAL_LM"))


@pytest.mark.parametrize("make_config", [prompt_config, LlamaAdapterConfig, v2_config])
def test_creating_and_loading_run_no_module_of_the_base(base, make_config, tmp_path):
    folder = save(trained_adapter(base, make_config()), tmp_path)
    bases = [copy.deepcopy(base) for _ in range(2)]
    for module in (module for each in bases for module in each.modules() if not list(module.children())):
        module.forward = lambda *args, **kwargs: pytest.fail("a module of the base was run")
    created, loaded = peft.get_peft_model(bases[0], make_config()), peft.PeftModel.from_pretrained(bases[1], folder)
    assert peft.get_peft_model_state_dict(created).keys() == peft.get_peft_model_state_dict(loaded).keys()
