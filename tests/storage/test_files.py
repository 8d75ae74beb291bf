"""Saved adapters: stock PEFT's format, the same on every release, and refused when they do not fit."""

import copy
import dataclasses
import json
import os
import sys
import warnings
from pathlib import Path

import peft
import pytest
import torch
import transformers
from checkpoint_fixture import FIXTURES, config_of, fixture_base, four_steps
from safetensors.torch import load_file, save_file
from tiny import (
    adapter_reads,
    assert_near,
    assert_refused_untouched,
    logits,
    needs,
    new_adapter,
    pretend_trained,
    prompt_config,
    save,
    since,
    tiny_model,
    trainable,
    trained_adapter,
    v2_config,
)
from training import assert_same, plain_trainer

from trl_gqa_adapter import AdapterError, LlamaAdapterConfig, LlamaAdapterV2Config, patch, unpatch
from trl_gqa_adapter.storage.checks import check_tensors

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
    fields = json.loads((tmp_path / "adapter_config.json").read_text())
    assert fields.keys() - {"peft_version"} == oldest_fields.keys()
    unpatch()
    peft.AdaptionPromptConfig(adapter_len=5, adapter_layers=2, target_modules="self_attn").save_pretrained(
        str(tmp_path)
    )
    stock = json.loads((tmp_path / "adapter_config.json").read_text())
    assert fields.keys() == stock.keys() and fields.get("peft_version") == stock.get("peft_version")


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
    with warnings.catch_warnings(record=True) as caught, pytest.raises((TypeError, ValueError)) as refusal:
        warnings.simplefilter("always")
        peft.PeftModel.from_pretrained(mha, folder)
    assert any("needs_trl_gqa_adapter" in str(each) for each in (refusal.value, *caught))


@pytest.mark.parametrize("name", sorted(path.name for path in FIXTURES.glob("*_peft_*") if "export" not in path.name))
def test_adapters_saved_on_other_releases(name):
    model = peft.PeftModel.from_pretrained(fixture_base(), str(FIXTURES / name))
    expected = load_file(FIXTURES / name / "expected.safetensors")
    assert_near(logits(model, expected["ids"]), expected["logits"])


@pytest.mark.parametrize(
    ("name", "release"),
    [("format1_peft_0.6.2", "4.34"), ("format1_peft_0.22.0", "5.27"), ("format2_peft_0.22.0", "5.27")],
)
def test_a_released_checkpoint_resumes_as_it_did_then(name, release, tmp_path):
    if not since(release) or (release == "4.34" and since("4.35")):
        pytest.skip("Trainer cannot read the state that a distant release saved")
    trainer = four_steps(tmp_path, config_of(name))
    trainer.train(resume_from_checkpoint=str(FIXTURES / "checkpoints" / name))
    expected = load_file(FIXTURES / "checkpoints" / name / "expected.safetensors")
    assert_near(peft.get_peft_model_state_dict(trainer.model), expected, 1e-5)  # CPUs round differently


def test_a_resumed_run_keeps_its_checkpoints_step_sizes(tmp_path):
    steps = {"prompt_scale": 2, "gate_scale": 64, "scale_step": 1, "down_step": 8, "up_step": 16, "up_taper": 2}
    first, resumed = four_steps(tmp_path, v2_config(**steps)), four_steps(tmp_path, v2_config())
    first.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_same(*(peft.get_peft_model_state_dict(trainer.model) for trainer in (resumed, first)))
    assert steps.items() <= vars(peft.PeftConfig.from_pretrained(str(tmp_path / "checkpoint-4"))).items()


def test_a_raw_copy_is_true_after_a_resume_has_changed_the_step_sizes(tmp_path):
    """TRL makes its reference by copying raw values into a new adapter."""
    four_steps(tmp_path, v2_config(up_step=16, prompt_scale=2)).train()
    (resumed := four_steps(tmp_path, v2_config())).train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    model = resumed.model
    model.add_adapter("ref", model.peft_config["default"])
    for name, parameter in trainable(model).items():
        model.get_parameter(name.replace(".default.", ".ref.")).data.copy_(parameter)
    assert_same(*(peft.get_peft_model_state_dict(model, adapter_name=name) for name in ("ref", "default")))


def test_a_resume_adds_the_adapters_that_only_the_checkpoint_has(tmp_path):
    first, resumed = four_steps(tmp_path, v2_config()), four_steps(tmp_path, v2_config())
    first.model.add_adapter("other", v2_config())
    pretend_trained(first.model, "other")
    first.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert resumed.model.active_adapter == "default"
    assert_same(*(peft.get_peft_model_state_dict(each.model, adapter_name="other") for each in (resumed, first)))


def test_a_load_plans_once_and_checks_once(base, tmp_path):
    folder, calls = save(trained_adapter(base, v2_config()), tmp_path), []
    watched = {LlamaAdapterV2Config.plan_parts.__code__, check_tensors.__code__}
    sys.setprofile(lambda frame, event, _: calls.append(frame.f_code) if event == "call" else None)
    try:
        copy.deepcopy(base).load_adapter(folder)
        peft.PeftModel.from_pretrained(base, folder).load_adapter(folder, "second")
    finally:
        sys.setprofile(None)
    assert [calls.count(code) for code in watched] == [3, 3]


def test_an_adapter_that_the_checkpoint_lacks_keeps_its_step_sizes(tmp_path):
    four_steps(tmp_path, v2_config(up_taper=2)).train()
    resumed = four_steps(tmp_path, v2_config())
    resumed.model.add_adapter("later", v2_config(up_taper=0.25))
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert {name: each.up_taper for name, each in resumed.model.peft_config.items()} == {"default": 2, "later": 0.25}


def test_a_refused_checkpoint_leaves_the_step_sizes(tmp_path):
    four_steps(tmp_path, v2_config(scale_step=1, adapter_len=3)).train()
    resumed = four_steps(tmp_path, v2_config(adapter_len=4))
    before = copy.deepcopy(resumed.model)
    with pytest.raises(AdapterError, match="adaption_prompt"):
        resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_same(resumed.model.state_dict(), before.state_dict())
    assert resumed.model.peft_config == before.peft_config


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


@pytest.mark.parametrize(
    ("edit", "match"),
    [
        (lambda fields, block: block.update(format=99), "format 99.*Upgrade"),
        (lambda fields, block: block.pop("format"), "format None"),
        (lambda fields, block: fields.update(auto_mapping=None), "has been lost"),
        (lambda fields, block: fields["auto_mapping"].update(trl_gqa_adapter="x"), "corrupt"),
        (lambda fields, block: block.update(novelty=1), "unknown keys.*novelty"),
        (lambda fields, block: block["llama_adapter"].update(novelty=1), "unknown keys.*novelty"),
        (lambda fields, block: block["llama_adapter"].pop("gate_scale"), "lost or unknown keys.*gate_scale"),
        (lambda fields, block: block["llama_adapter"].update(gate_scale="8"), "gate_scale must"),
    ],
)
def test_a_lost_or_unknown_block_is_refused(base, tmp_path, edit, match):
    path = Path(save(trained_adapter(base, LlamaAdapterConfig(gate="per_head")), tmp_path), "adapter_config.json")
    fields = json.loads(path.read_text())
    edit(fields, fields["auto_mapping"]["trl_gqa_adapter"])
    path.write_text(json.dumps(fields))
    assert_refused_untouched(base, lambda: peft.PeftModel.from_pretrained(base, str(tmp_path)), match)
    assert_refused_untouched(base, lambda: base.load_adapter(str(tmp_path)), match)


def test_a_later_pefts_own_keys_are_ignored_with_a_warning(base, tmp_path):
    model = trained_adapter(base)
    path = Path(save(model, tmp_path), "adapter_config.json")
    path.write_text(json.dumps({**json.loads(path.read_text()), "peft_version": "9.0.0", "novelty": None}))
    with pytest.warns(UserWarning, match="novelty"):
        assert torch.equal(logits(peft.PeftModel.from_pretrained(base, str(tmp_path))), logits(model))


@needs("0.8", "saving resized embeddings", peft)
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "extras",
    [
        {},
        {"modules_to_save": ["lm_head"]},
        pytest.param({"trainable_token_indices": [97]}, marks=needs("0.15", "trainable_token_indices", peft)),
    ],
)
def test_resized_embeddings_come_back(tmp_path, extras, tied):
    folder = save(tiny_model(tie_word_embeddings=tied), tmp_path / "base")

    def resized():
        base = transformers.AutoModelForCausalLM.from_pretrained(folder)
        base.resize_token_embeddings(100)
        torch.nn.init.normal_(base.get_input_embeddings().weight[96:])
        return base

    model, ids = trained_adapter(resized(), **extras), torch.arange(90, 100)[None]
    model.save_pretrained(str(tmp_path / "adapter"), save_embedding_layers=True)
    assert torch.equal(
        logits(peft.PeftModel.from_pretrained(resized(), str(tmp_path / "adapter")), ids), logits(model, ids)
    )


def test_layers_that_were_compiled_one_by_one(base, tmp_path):
    model = trained_adapter(base, modules_to_save=["down_proj"])
    expected, layers = logits(model), model.get_base_model().model.layers
    for index, layer in enumerate(layers):
        layers[index] = torch.compile(layer, backend="eager")
    model.load_adapter(save(model, tmp_path), "default")
    assert torch.equal(logits(peft.PeftModel.from_pretrained(base, str(tmp_path))), expected)


def test_loading_and_resuming_read_the_tensors_once(base, tmp_path):
    folder = save(trained_adapter(base), tmp_path)
    four_steps(tmp_path, prompt_config(adapter_len=3)).train()
    resumed = four_steps(tmp_path, prompt_config(adapter_len=3))
    with adapter_reads() as reads:
        peft.PeftModel.from_pretrained(base, folder).load_adapter(folder, "second")
        resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert len(reads) == 3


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


def changing(part, change):
    def damage(path):
        save_file({key: change(tensor) if part in key else tensor for key, tensor in load_file(path).items()}, path)

    return damage


def adding(key):
    return lambda path: save_file({**load_file(path), key: torch.ones(1)}, path)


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
        ({}, changing("2.self_attn.adaption_gate", lambda x: x * torch.nan), "2.self_attn.adaption_gate .* NaN"),
        ({}, changing("adaption_prompt", lambda x: x / 0), "adaption_prompt .* inf"),
        ({}, changing("adaption_prompt", lambda x: x.double() * 1e300), "adaption_prompt .* inf"),
        ({}, changing("lm_head", lambda x: x * torch.nan), "lm_head.weight .* NaN"),
        ({}, changing("adaption_gate", torch.Tensor.long), "adaption_gate holds torch.int64"),
        ({}, changing("lm_head", torch.Tensor.int), "lm_head.weight holds torch.int32"),
        ({}, adding("base_model.model.model.layers.1.self_attn.q_proj.lora_A.weight"), "dropped: .*lora_A"),
        ({}, adding("base_model.model.model.layers.1.mlp.adaption_gate"), "dropped: .*mlp.adaption_gate"),
        ({}, adding("other.layers.1.self_attn.adaption_gate"), "two tensors for one place"),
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


@needs("4.57", "a Trainer that saves a compiled model's adapter")
def test_a_trainer_saves_a_compiled_model(base, tmp_path):
    model = trained_adapter(base, v2_config(modules_to_save=["lm_head"]))
    plain_trainer(torch.compile(model, backend="eager"), tmp_path).save_model()
    assert torch.equal(logits(peft.PeftModel.from_pretrained(base, str(tmp_path))), logits(model))


@pytest.mark.parametrize("parent", [peft.AdaptionPromptConfig, LlamaAdapterConfig, LlamaAdapterV2Config])
def test_a_subclass_with_one_more_field_loads_as_its_parent(base, parent, tmp_path):
    config = dataclasses.make_dataclass("Mine", [("note", str, "mine")], bases=(parent,))(
        adapter_len=3, adapter_layers=1
    )
    folder = save(model := trained_adapter(base, config), tmp_path)
    with pytest.warns(UserWarning, match="note"):
        loaded = peft.PeftModel.from_pretrained(base, folder)
    assert torch.equal(logits(loaded), logits(model)) and type(loaded.peft_config["default"]) is parent
