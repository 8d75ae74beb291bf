"""Export builds the base that trained, accounts for every tensor, or says what differs."""

import copy
import json
import os
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from family_models import family_model
from safetensors.torch import load_file, save_file
from tiny import (
    IDS,
    VOCAB,
    assert_far,
    assert_near,
    logits,
    lora_config,
    needs,
    pretend_trained,
    save,
    since,
    tiny_model,
    trained_adapter,
    v2_config,
)
from training import ROOT, python, word_tokenizer
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from trl_gqa_adapter import AdapterError, export
from trl_gqa_adapter.__main__ import main

pytestmark = [needs("4.57", "export"), pytest.mark.filterwarnings("ignore:Neither the adapter nor its base")]
load = AutoModelForCausalLM.from_pretrained


def in_4_bits(folder, **options):
    quantization = transformers.BitsAndBytesConfig(load_in_4bit=True)
    return load(folder, quantization_config=quantization, device_map="cpu", **options)


def adapted(base, config=None):
    return pretend_trained(peft.get_peft_model(base, config or v2_config())).eval()


def edit_json(file, edit):
    fields = json.loads(Path(file).read_text())
    edit(fields)
    Path(file).write_text(json.dumps(fields))


def without_record(folder):
    edit_json(f"{folder}/adapter_config.json", lambda fields: fields["auto_mapping"]["trl_gqa_adapter"].pop("base"))
    return folder


def edit_tensors(file, edit):
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    edit(tensors)
    save_file(tensors, file, {"format": "pt"})


def assert_refused(source, out, match, **options):
    with pytest.raises(AdapterError, match=match):
        export(source, out, **options)
    assert not out.exists()


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (lambda base: adapted(base, lora_config(lora_alpha=1e-3)).merge_and_unload(), "q_proj.weight"),
        (lambda base: base.model.embed_tokens.weight.data[77].zero_(), "embed_tokens.weight"),
        (lambda base: base.model.layers[1].mlp.down_proj.weight.data[:, 5].mul_(2), "down_proj.weight"),
    ],
)
def test_a_base_that_was_changed_in_memory(base, base_folder, change, kind, out, tmp_path):
    change(base)
    changed, model = save(base, tmp_path / "changed"), trained_adapter(base, v2_config())
    assert_refused(folder := save(model, tmp_path / "adapter"), out, f"other weights .*{kind}")
    export(folder, out, base=changed)
    export(model, tmp_path / "live", dtype="float32")
    for each in (out, tmp_path / "live"):
        assert_near(logits(load(each)), logits(model))
    export(folder, tmp_path / "on_purpose", base=base_folder)
    on_the_stored_base = peft.PeftModel.from_pretrained(load(base_folder), folder)
    assert_near(logits(load(tmp_path / "on_purpose")), logits(on_the_stored_base))


def test_rope_that_was_set_after_loading_and_never_ran(base, out, tmp_path):
    before = base.config.rope_scaling
    base.config.rope_scaling = {**(before or {}), "rope_type": "linear", "factor": 2.0}
    model = adapted(base)
    for source in (model, folder := save(model, tmp_path / "adapter")):
        assert_refused(source, out, "other RoPE frequencies")
    edit_json(
        f"{folder}/adapter_config.json",
        lambda fields: fields["auto_mapping"]["trl_gqa_adapter"]["base"]["config_changes"].clear(),
    )
    export(folder, out)
    assert_near(logits(load(out)), logits(model))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_dynamic_rope_that_has_grown_and_been_cast_is_still_the_config_s(dtype, tmp_path):
    config = tiny_model().config
    config.rope_scaling = {**(config.rope_scaling or {}), "rope_type": "dynamic", "factor": 4.0}
    config.max_position_embeddings = 2
    model = adapted(
        load(save(AutoModelForCausalLM.from_config(config), tmp_path / "base")), v2_config(adapter_layers=0)
    )
    model.to(dtype)(input_ids=IDS)
    for name, source in (("live", model), ("saved", save(model, tmp_path / "adapter"))):
        export(source, tmp_path / name)
        assert load(tmp_path / name).config.rope_scaling["rope_type"] == "dynamic"


def test_base_weights_that_trained_beside_the_adapter(base, out, tmp_path):
    model = adapted(base)
    base.model.norm.weight.data += 0.1
    assert_refused(save(model, tmp_path / "adapter"), out, "norm.weight")


@pytest.mark.parametrize("in_two_steps", [False, True])
def test_a_lora_that_was_merged_into_a_quantized_base(base_folder, in_two_steps, out, tmp_path):
    lora = adapted(in_4_bits(base_folder), lora_config())
    if in_two_steps:
        lora.merge_adapter()
    model = adapted(lora.unload() if in_two_steps else lora.merge_and_unload())
    for source in (model, save(model, tmp_path / "adapter")):
        assert_refused(source, out, "was merged into")


@pytest.mark.parametrize("quantized", [False, True])
def test_base_files_that_have_changed_or_moved(base_folder, quantized, out, tmp_path):
    stored = shutil.copytree(base_folder, tmp_path / "base")
    folder = save(adapted((in_4_bits if quantized else load)(stored)), tmp_path / "adapter")
    edit_tensors(stored / "model.safetensors", lambda tensors: tensors["model.norm.weight"].mul_(2))
    assert_refused(folder, out, "norm.weight")
    edit_json(stored / "config.json", lambda fields: fields.update(rms_norm_eps=0.5))
    assert_refused(folder, out, "rms_norm_eps is 0.5 and was 1e-06")
    shutil.rmtree(stored)
    assert_refused(folder, out, "If it has moved")
    edit_json(f"{folder}/adapter_config.json", lambda fields: fields.update(base_model_name_or_path=base_folder))
    export(folder, out)
    assert_near(logits(load(out)), logits(peft.PeftModel.from_pretrained(load(base_folder), folder)))


def test_an_adapter_that_went_on_training_on_another_base(base, out, tmp_path):
    other = load(save(tiny_model(initializer_range=0.1), tmp_path / "other"))
    model = peft.PeftModel.from_pretrained(other, save(adapted(base), tmp_path / "first"))
    export(save(model, tmp_path / "second"), out)
    assert_near(logits(load(out)), logits(model))


@pytest.mark.parametrize("is_offloaded", [False, True])
def test_a_base_that_is_loaded_again_keeps_the_live_configs_and_a_rescale(base_folder, is_offloaded, out, tmp_path):
    device_map = {"model.layers.0": "disk", "model.layers.1": "cpu", "model.layers.2": "cpu", "lm_head": "cpu"}
    device_map |= {f"model.{name}": "cpu" for name in ("embed_tokens", "norm", "rotary_emb")}
    offload = {"device_map": device_map, "offload_folder": tmp_path / "offload"} if is_offloaded else {}
    model = adapted((load if is_offloaded else in_4_bits)(base_folder, rms_norm_eps=0.3, **offload))
    model.generation_config.eos_token_id = [2, 7]
    expected = peft.PeftModel.from_pretrained(load(base_folder, rms_norm_eps=0.3), save(model, tmp_path / "adapter"))
    from peft.helpers import rescale_adapter_scale

    with rescale_adapter_scale(model, 0.5), rescale_adapter_scale(expected, 0.5):
        export(model, out)
        assert_near(logits(load(out)), logits(expected))
    assert load(out).generation_config.eos_token_id == [2, 7]


REVISIONS = """
import sys, peft, torch, transformers, trl_gqa_adapter.auto
from trl_gqa_adapter import LlamaAdapterV2Config, export
for number, loader in enumerate((transformers.AutoModelForCausalLM, transformers.LlamaForCausalLM)):
    model = peft.get_peft_model(loader.from_pretrained("org/base", revision="v1"), LlamaAdapterV2Config())
    model.save_pretrained(f"{sys.argv[1]}/adapter{number}", save_embedding_layers=False)
open(f"{sys.argv[1]}/models--org--base/refs/v1", "w").write("b" * 40)  # the tag moves on
for number in range(2):
    export(f"{sys.argv[1]}/adapter{number}", f"{sys.argv[1]}/out{number}")
"""


def test_the_commit_that_was_loaded(tmp_path):
    trained, later = tiny_model(), tiny_model(initializer_range=0.1)
    (tmp_path / "models--org--base/refs").mkdir(parents=True)
    for revision, commit, model in (("v1", "a" * 40, trained), ("main", "b" * 40, later)):
        word_tokenizer().save_pretrained(save(model, tmp_path / "models--org--base/snapshots" / commit))
        (tmp_path / "models--org--base/refs" / revision).write_text(commit)
    python("-c", REVISIONS, tmp_path, environment={"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"})
    for folder in (tmp_path / "out0", tmp_path / "out1"):
        assert_near(logits(load(folder)), logits(trained))
        assert (folder / "tokenizer.json").exists()


def test_a_base_in_a_subfolder(out, tmp_path):
    save(tiny_model(initializer_range=0.1), tmp_path / "base")
    tiny_model().save_pretrained(tmp_path / "base/inner", variant="ema")
    model = adapted(load(tmp_path / "base", subfolder="inner", variant="ema"))
    export(save(model, tmp_path / "adapter"), out)
    assert_near(logits(load(out)), logits(model))


@pytest.mark.parametrize("has_record", [True, False])
@pytest.mark.parametrize("loader", ["AutoModelForCausalLM", "AutoModelForImageTextToText"])
@pytest.mark.parametrize("model_type", ["gemma3", "llama4", "qwen3_5"])
def test_a_lora_over_prompts_on_a_multimodal_checkpoint(model_type, loader, has_record, out, tmp_path):
    stored, loader = save(family_model(model_type), tmp_path / "base"), getattr(transformers, loader)
    lower = save(adapted(loader.from_pretrained(stored), v2_config(adapter_layers=1)), tmp_path / "lower")
    lora = lora_config(target_modules=r"(?!.*vis).*layers.*\.(v_proj|k_proj)")
    model = adapted(peft.PeftModel.from_pretrained(loader.from_pretrained(stored), lower), lora)
    folder = save(model, tmp_path / "upper")
    export(folder if has_record else without_record(folder), out)
    for each in {loader, AutoModelForCausalLM}:
        assert_near(logits(each.from_pretrained(out)), logits(model))


@pytest.mark.parametrize(
    ("edit", "match"),
    [
        (lambda tensors: tensors.pop(min(key for key in tensors if "lora_B" in key)), "missing .*lora_B"),
        (
            lambda tensors: tensors.update({"base_model.model.x.lora_A.weight": torch.ones(1)}),
            "no place for .*x.lora_A",
        ),
        (lambda tensors: tensors.pop("base_model.model.lm_head.weight"), "lm_head"),
    ],
)
def test_every_tensor_of_a_stacked_lora(base, base_folder, edit, match, out, tmp_path):
    lower = peft.PeftModel.from_pretrained(load(base_folder), save(adapted(base), tmp_path / "lower"))
    folder = save(adapted(lower, lora_config(modules_to_save=["lm_head"])), tmp_path / "upper")
    edit_tensors(f"{folder}/adapter_model.safetensors", edit)
    assert_refused(folder, out, match)


@pytest.mark.parametrize(
    ("change", "match"),
    [
        (lambda base: base.add_module("value_head", torch.nn.Linear(64, 1)), "value_head.bias.*would drop"),
        (lambda base: base.model.layers.__delitem__(0), "replaced after|lacks"),
        (lambda base: base.model.register_module("norm", torch.nn.Identity()), "lacks model.norm.weight"),
        (lambda base: base.register_module("lm_head", torch.nn.Linear(64, 5, False)), "has shape"),
    ],
)
def test_a_live_model_that_its_class_would_not_load(base, change, match, out):
    model = adapted(base)
    change(base)
    assert_refused(model, out, match)


def test_tables_that_were_tied_by_hand(base, out):
    base.lm_head.weight = base.model.embed_tokens.weight
    export(model := adapted(base), out)
    assert_near(logits(load(out)), logits(model))


def test_weights_that_neither_the_base_nor_the_adapter_holds(base, base_folder, out, tmp_path):
    unsaved_head = adapted(AutoModelForSequenceClassification.from_pretrained(base_folder), v2_config(task_type=None))
    assert_refused(save(unsaved_head, tmp_path / "head"), out, "holds all of score.weight", base=base_folder)
    base.resize_token_embeddings(VOCAB + 2)
    folder = save(adapted(base), tmp_path / "rows", save_embedding_layers=False)
    assert_refused(folder, out, "holds all of .*embed_tokens", tokenizer=word_tokenizer())


def test_an_adapter_without_a_record_takes_its_tokenizers_padding_id(base_folder, out, tmp_path):
    base = AutoModelForSequenceClassification.from_pretrained(base_folder, pad_token_id=5, num_labels=1)
    model, tokenizer, padded = adapted(base, v2_config(task_type="SEQ_CLS")), word_tokenizer(), IDS.clone()
    tokenizer.pad_token, padded[0, 6:] = "w5", 5
    tokenizer.save_pretrained(folder := without_record(save(model, tmp_path / "adapter")))
    export(folder, out)
    assert_near(logits(AutoModelForSequenceClassification.from_pretrained(out), padded), logits(model, padded))


@pytest.mark.parametrize("folder", sorted((ROOT / "tests/fixtures").glob("format*")), ids=lambda folder: folder.name)
def test_adapters_of_earlier_releases(folder, out):
    if "base_record" in folder.name and not since("5.0"):  # its base had no folder, so it records the whole config
        return assert_refused(folder, out, "transformers 4 and 5", base=ROOT / "tests/fixtures/base")
    export(folder, out, base=ROOT / "tests/fixtures/base")
    expected = load_file(folder / "expected.safetensors")
    assert_near(logits(load(out), expected["ids"]), expected["logits"])


def test_a_config_that_was_read_from_another_adapter_brings_no_record(base_folder, out, tmp_path):
    first = save(adapted(load(base_folder, rms_norm_eps=0.3)), tmp_path / "first")
    model = adapted(load(base_folder), peft.PeftConfig.from_pretrained(first))
    export(save(copy.deepcopy(model), tmp_path / "second"), out)
    assert_near(logits(load(out)), logits(model))
    assert_far(logits(load(out)), logits(peft.PeftModel.from_pretrained(load(base_folder, rms_norm_eps=0.3), first)))


def test_a_plain_transformers_model_records_its_base_too(base_folder, out, tmp_path):
    model = load(base_folder, rms_norm_eps=0.3)
    model.add_adapter(v2_config())
    export(save(pretend_trained(model), tmp_path / "adapter"), out)
    assert_near(logits(load(out)), logits(model))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda base: os.truncate(base / "model.safetensors", 5000), "cannot be loaded"),
        (lambda base: os.truncate(base / "config.json", 50), "cannot be loaded"),
        (lambda base: os.remove(base / "model.safetensors"), "cannot be loaded"),
        (lambda base: edit_tensors(base / "model.safetensors", lambda each: each.pop("lm_head.weight")), "lm_head"),
    ],
)
def test_a_damaged_base_gets_one_line(base_folder, damage, cause, out, tmp_path, capfd):
    stored = shutil.copytree(base_folder, tmp_path / "base")
    folder = save(adapted(copy.deepcopy(load(stored))), tmp_path / "adapter")
    damage(stored)
    capfd.readouterr()
    assert main(["export", folder, str(out)]) == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert cause in line and str(stored) in line and not out.exists()


@needs("5.27", "dequantizing FP8")
def test_a_checkpoint_that_is_stored_in_fp8_and_trained_dequantized(base_folder, out, tmp_path):
    def quantize(tensors):
        for key in [key for key in tensors if key.endswith("_proj.weight")]:
            tensors[f"{key}_scale_inv"] = tensors[key].abs().max().view(1, 1) / 448
            tensors[key] = (tensors[key] / tensors[f"{key}_scale_inv"]).to(torch.float8_e4m3fn)

    stored = shutil.copytree(base_folder, tmp_path / "base")
    edit_tensors(stored / "model.safetensors", quantize)
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    edit_json(stored / "config.json", lambda fields: fields.update(quantization_config=settings))
    model = adapted(load(stored, quantization_config=transformers.FineGrainedFP8Config(dequantize=True)))
    for number, source in enumerate((model, save(model, tmp_path / "adapter"))):
        export(source, out / str(number))
        assert_near(logits(load(out / str(number))), logits(model))
