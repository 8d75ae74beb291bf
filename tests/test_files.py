"""Saved adapters: stock PEFT's format, the same on every release, and refused when they do not fit."""

import copy
import json
import os
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny import (
    assert_near,
    from_config,
    logits,
    needs,
    new_adapter,
    prompt_config,
    save,
    since,
    tiny_model,
    trainable,
    trained_adapter,
)

from trl_gqa_adapter import AdapterError, LlamaAdapterConfig, patch, unpatch

FIXTURES = Path(__file__).parent / "fixtures"
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture
def mha():
    """The one layout that stock PEFT gets right on every release."""
    if since("4.48") and not since("0.15", peft):
        pytest.skip("stock PEFT's adaption prompt crashes on this pair of releases")
    return tiny_model(num_key_value_heads=8)


def test_keys_shapes_and_config_are_stock(base, tmp_path):
    save(trained_adapter(base), tmp_path)
    assert {key: tuple(tensor.shape) for key, tensor in load_file(tmp_path / WEIGHTS).items()} == {
        f"base_model.model.model.layers.{layer}.self_attn.adaption_{kind}": shape
        for layer in (1, 2)
        for kind, shape in (("prompt", (1, 5, 64)), ("gate", (1,)))
    }
    oldest_fields = json.loads((FIXTURES / "stock_peft_0.6.2/adapter_config.json").read_text())
    assert json.loads((tmp_path / "adapter_config.json").read_text()).keys() == oldest_fields.keys()


@pytest.mark.parametrize("make_config", [prompt_config, lambda: LlamaAdapterConfig(task_type="CAUSAL_LM")])
def test_stock_peft_loads_ours(mha, make_config, tmp_path):
    model = trained_adapter(mha, make_config())
    expected, folder = logits(model), save(model, tmp_path)
    unpatch()
    assert_near(logits(peft.PeftModel.from_pretrained(mha, folder)), expected)


@pytest.mark.parametrize("safe", [True, False])
def test_we_load_stock_pefts(mha, tmp_path, safe):
    unpatch()
    stock = new_adapter(mha)
    for parameter in trainable(stock).values():
        parameter.data.add_(0.5)
    expected = logits(stock)
    stock.save_pretrained(str(tmp_path), safe_serialization=safe)
    patch()
    assert_near(logits(peft.PeftModel.from_pretrained(mha, str(tmp_path))), expected)


@pytest.mark.parametrize("options", [{"gate": "per_head"}, {"modules_to_save": ["lm_head"]}])
def test_stock_peft_refuses_what_it_cannot_reproduce(mha, options, tmp_path):
    model = trained_adapter(mha, LlamaAdapterConfig(task_type="CAUSAL_LM", **options))
    folder = save(model, tmp_path)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(copy.deepcopy(mha), folder)), logits(model))
    unpatch()
    with pytest.raises(ValueError, match="more adapter layers"):
        peft.PeftModel.from_pretrained(mha, folder)


@pytest.mark.parametrize(
    "name", sorted(path.name for path in FIXTURES.iterdir() if path.name != "base" and path.is_dir())
)
def test_adapters_saved_on_other_releases(name):
    base = from_config(transformers.LlamaConfig.from_pretrained(FIXTURES / "base"))
    base.load_state_dict(load_file(FIXTURES / "base/model.safetensors"))
    model = peft.PeftModel.from_pretrained(base, str(FIXTURES / name))
    expected = load_file(FIXTURES / name / "expected.safetensors")
    assert_near(logits(model, expected["ids"]), expected["logits"])


def test_load_state_dict_takes_the_adapter_file(base, tmp_path):
    model, fresh = trained_adapter(base, LlamaAdapterConfig()), new_adapter(base, LlamaAdapterConfig())
    assert not fresh.load_state_dict(load_file(f"{save(model, tmp_path)}/{WEIGHTS}"), strict=False).unexpected_keys
    assert torch.equal(logits(fresh), logits(model))


@needs("0.13", "low_cpu_mem_usage", peft)
def test_low_cpu_mem_usage(base, tmp_path):
    model = trained_adapter(base.bfloat16())
    reloaded = peft.PeftModel.from_pretrained(base, save(model, tmp_path), low_cpu_mem_usage=True)
    assert torch.equal(logits(reloaded), logits(model))


def test_a_truncated_config_is_named(base, tmp_path):
    os.truncate(Path(save(trained_adapter(base), tmp_path), "adapter_config.json"), 50)
    with pytest.raises(AdapterError, match="adapter_config.json in .* is truncated"):
        peft.PeftModel.from_pretrained(base, str(tmp_path))


def test_a_later_format_is_refused(base, tmp_path):
    path = Path(save(trained_adapter(base, LlamaAdapterConfig()), tmp_path), "adapter_config.json")
    path.write_text(path.read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(AdapterError, match="format 2.*Upgrade"):
        peft.PeftModel.from_pretrained(base, str(tmp_path))


def model_state(model):
    hooks = [len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules()]
    return repr(model), list(trainable(model)), hooks, list(getattr(model, "peft_config", ())), logits(model).tolist()


def assert_refused_untouched(model, action, match):
    before = model_state(model)
    with pytest.raises(AdapterError, match=match):
        action()
    assert model_state(model) == before


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *((field, value) for field in ("adapter_layers", "adapter_len") for value in (None, 0, -1, 2.5, "2", True)),
        ("adapter_layers", 4),
        ("adapter_len", 10**9),
        ("target_modules", "mlp"),
        ("modules_to_save", ["no_such_module"]),
        ("modules_to_save", ["self_attn"]),
        ("modules_to_save", "lm_head"),
    ],
)
def test_a_bad_config_is_refused(base, field, value):
    model = trained_adapter(base)
    assert_refused_untouched(base, lambda: peft.get_peft_model(base, prompt_config(**{field: value})), field)
    assert_refused_untouched(model, lambda: model.add_adapter("other", prompt_config(**{field: value})), field)


@pytest.mark.parametrize("name", ["default", "a.b", "training"])
def test_a_bad_adapter_name_is_refused(base, name):
    model = trained_adapter(base)
    assert_refused_untouched(model, lambda: model.add_adapter(name, prompt_config()), name)


def test_adapting_twice_is_refused(base):
    inner = trained_adapter(base).get_base_model()
    assert_refused_untouched(inner, lambda: peft.get_peft_model(inner, prompt_config()), "already has")


def without(part):
    def damage(path):
        save_file({key: tensor for key, tensor in load_file(path).items() if part not in key}, path)

    return damage


@pytest.mark.parametrize(
    ("shape", "damage", "match"),
    [
        ({"num_hidden_layers": 5}, None, "another depth"),
        ({"num_hidden_layers": 2}, None, "another depth"),
        ({"hidden_size": 32}, None, "another width"),
        ({"vocab_size": 128}, None, "vocabulary size"),
        ({}, lambda path: os.truncate(path, path.stat().st_size - 100), "truncated"),
        ({}, lambda path: os.truncate(path, 0), "truncated"),
        ({}, os.remove, "weights are missing"),
        ({}, without("1.self_attn.adaption_gate"), "missing: adaption_gate of layer 1"),
        ({}, without("adaption"), "missing"),
        ({}, without("lm_head"), "missing: lm_head.weight"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(base, tmp_path, shape, damage, match):
    folder = save(trained_adapter(base, modules_to_save=["lm_head"]), tmp_path)
    if damage:
        damage(tmp_path / WEIGHTS)
    other = tiny_model(**shape)
    adapted = trained_adapter(other, modules_to_save=["lm_head"])
    assert_refused_untouched(other, lambda: peft.PeftModel.from_pretrained(other, folder), match)
    for name in ("default", "other"):
        assert_refused_untouched(adapted, lambda name=name: adapted.load_adapter(folder, name), match)
    if since("4.57"):
        assert_refused_untouched(other, lambda: other.load_adapter(folder), match)
