"""One folder that gives the trained model's logits, or is refused."""

import copy
import json
import os
import re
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
    generate,
    logits,
    lora_config,
    model_state,
    needs,
    pretend_trained,
    prompt_config,
    save,
    tiny_model,
    trained_adapter,
    v2_config,
)
from training import ROOT, assert_same, plain_trainer, python, sft_trainer, word_tokenizer
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from trl_gqa_adapter import AdapterError, LlamaAdapterConfig, export, unpatch
from trl_gqa_adapter.__main__ import main
from trl_gqa_adapter.exporting import weight_files

pytestmark = [needs("4.57", "export"), pytest.mark.filterwarnings("ignore:Neither the adapter nor its base")]
load = AutoModelForCausalLM.from_pretrained


@pytest.fixture
def exported(base, out):
    model = trained_adapter(base, v2_config())
    export(model, out)
    return logits(model)


def both_ways(model, tmp_path, auto_class=AutoModelForCausalLM):
    """The live model's export and its folder's must each give its logits, and leave it as it was."""
    before, weights = model_state(model), copy.deepcopy(model.state_dict())
    export(model, tmp_path / "live")
    assert model_state(model) == before
    assert_same(model.state_dict(), weights)
    assert main(["export", save(model, tmp_path / "adapter"), str(tmp_path / "saved")]) == 0
    for name in ("live", "saved"):
        reloaded, report = auto_class.from_pretrained(tmp_path / name, output_loading_info=True)
        assert not any(report.values())
        assert_near(logits(reloaded), logits(model))
    return reloaded


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "config",
    [
        prompt_config(),
        LlamaAdapterConfig("CAUSAL_LM", gate="per_head"),
        v2_config(rank=2),
        v2_config(modules_to_save=["lm_head", "mlp"]),
        v2_config(trainable_token_indices=IDS[0, :3].tolist()),
        v2_config(task_type=None),
    ],
)
def test_the_export_gives_the_trained_logits(config, tied, tmp_path, monkeypatch):
    monkeypatch.setattr(weight_files, "SMALLEST_SHARD", 1)
    model = trained_adapter(load(save(tiny_model(tie_word_embeddings=tied), tmp_path / "base")), config)
    reloaded = both_ways(model, tmp_path)
    assert torch.equal(generate(reloaded), generate(model))
    assert len(list((tmp_path / "saved").glob("folded-*"))) == 4


@pytest.mark.parametrize(
    "model_type",
    [
        "apertus",
        "bamba",
        "exaone",
        "gemma3",
        "gpt_oss",
        "mixtral",
        "olmo2",
        "phi3",
        "qwen2_moe",
        "qwen3_next",
        "sarvam_moe",
    ],
)
def test_types_whose_files_differ_from_their_modules(model_type, tmp_path, monkeypatch):
    monkeypatch.setattr(weight_files, "SMALLEST_SHARD", 1)
    base = family_model(model_type)
    folder = save(base, tmp_path / "base")
    both_ways(trained_adapter(type(base).from_pretrained(folder), v2_config(adapter_layers=1)), tmp_path, type(base))


def test_a_type_with_its_own_config_and_another_s_model_class(tmp_path):
    folder = save(family_model("exaone"), tmp_path / "base")
    file = Path(folder, "config.json")
    fields = json.loads(file.read_text())
    del fields["rms_norm_eps"]
    file.write_text(json.dumps(fields | {"layer_norm_epsilon": 0.1}))  # a name that only EXAONE's config reads
    both_ways(trained_adapter(load(folder), v2_config(adapter_layers=1)), tmp_path)


def test_without_prompts_it_is_a_plain_model(base, base_folder, out):
    model = trained_adapter(base, v2_config(adapter_layers=0))
    export(model, out)
    expected = logits(model)
    unpatch()
    assert sorted(os.listdir(out)) == sorted([*os.listdir(base_folder), "README.md"])
    assert json.loads((out / "config.json").read_text()) == json.loads(Path(base_folder, "config.json").read_text())
    assert_near(logits(load(out)), expected)


def test_a_classifier(base_folder, tmp_path):
    base = AutoModelForSequenceClassification.from_pretrained(base_folder, num_labels=5)
    both_ways(trained_adapter(base, v2_config(task_type="SEQ_CLS")), tmp_path, AutoModelForSequenceClassification)


@pytest.mark.parametrize("lora_is_below", [True, False])
@pytest.mark.parametrize("make_config", [prompt_config, v2_config])
def test_a_stack(base, make_config, lora_is_below, tmp_path):
    lora = lora_config(target_modules=["k_proj", "v_proj", "down_proj", "embed_tokens"])
    lower, upper = (lora, make_config()) if lora_is_below else (make_config(), lora)
    below = peft.PeftModel.from_pretrained(copy.deepcopy(base), save(trained_adapter(base, lower), tmp_path / "lower"))
    model = peft.get_peft_model(below, upper).eval()
    for parameter in model.parameters():
        parameter.data += 0.02 * parameter.requires_grad
    assert_far(logits(model), logits(peft.PeftModel.from_pretrained(base, tmp_path / "lower")))
    both_ways(model, tmp_path)

    (tmp_path / "lower").rename(tmp_path / "moved")
    with pytest.raises(AdapterError, match="lower is not an adapter"):
        export(tmp_path / "adapter", tmp_path / "again")
    export(tmp_path / "adapter", tmp_path / "again", below=tmp_path / "moved")
    assert_near(logits(load(tmp_path / "again")), logits(model))


def test_dora_folds_under_a_prompt_but_not_with_scales(base, tmp_path):
    def over_dora(config):
        return pretend_trained(peft.get_peft_model(trained_adapter(base, lora_config(use_dora=True)), config)).eval()

    export(model := over_dora(prompt_config()), tmp_path / "prompt")
    assert_near(logits(load(tmp_path / "prompt")), logits(model))
    with pytest.raises(AdapterError, match="plain, unmerged LoRA"):
        export(over_dora(v2_config()), tmp_path / "scales")


@pytest.mark.parametrize("bits", ["load_in_4bit", "load_in_8bit"])
def test_a_quantized_base_is_exported_in_full(base, base_folder, out, tmp_path, bits):
    quantized = load(base_folder, quantization_config=transformers.BitsAndBytesConfig(**{bits: True}), device_map="cpu")
    stored = save(quantized, tmp_path / "stored")
    export(model := pretend_trained(peft.get_peft_model(quantized, v2_config())), out)
    adapter = save(model, tmp_path / "adapter")
    assert_near(logits(load(out)), logits(peft.PeftModel.from_pretrained(base, adapter)))
    with pytest.raises(AdapterError, match="stored quantized"):
        export(adapter, tmp_path / "again", base=stored)


def test_added_tokens_the_template_and_the_end_token(base, tmp_path):
    tokenizer = word_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    tokenizer.chat_template = "{{ messages[0].content }} <end>"
    base.resize_token_embeddings(len(tokenizer))
    model = trained_adapter(base, v2_config(trainable_token_indices=[VOCAB]))
    with pytest.raises(AdapterError, match="Tokens were added"):
        export(model, tmp_path / "live")
    tokenizer.save_pretrained(tmp_path / "adapter")
    transformers.Trainer(model, plain_trainer(base, tmp_path).args, processing_class=tokenizer)
    both_ways(model, tmp_path)
    for folder in (tmp_path / "live", tmp_path / "saved"):
        assert (
            AutoTokenizer.from_pretrained(folder).apply_chat_template([{"content": "w5"}], tokenize=False) == "w5 <end>"
        )
        assert transformers.GenerationConfig.from_pretrained(folder).eos_token_id == [VOCAB, 2]


def test_straight_after_training_and_through_pipeline(base, out, tmp_path):
    trainer = sft_trainer(base, tmp_path, v2_config(), bf16=True, gradient_checkpointing=True, learning_rate=3e-3)
    trainer.train()
    export(trainer.model, out)
    assert trainer.model.training
    expected = logits(trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False).eval())
    assert_near(logits(transformers.pipeline("text-generation", str(out)).model), expected)


@pytest.mark.parametrize(
    "options", [{"attn_implementation": "eager"}, {"dtype": torch.bfloat16}, {"device_map": "cpu"}]
)
def test_ways_of_loading(exported, out, options):
    assert_near(logits(transformers.LlamaForCausalLM.from_pretrained(out, **options)), exported, 0.05)


@pytest.mark.parametrize("auto_class", [AutoModelForCausalLM, transformers.LlamaForCausalLM])
def test_plain_transformers_refuses_it(exported, out, auto_class):
    model = load(out)
    unpatch()
    with pytest.raises((OSError, ValueError), match="needs_trl_gqa_adapter|no file named"):
        auto_class.from_pretrained(out)
    with pytest.raises(RuntimeError, match="patches are off"):
        logits(model)


def test_an_export_is_never_saved_or_trained_without_its_prompts(exported, out, tmp_path):
    model = load(out)
    for action in (lambda: model.save_pretrained(tmp_path / "bare"), lambda: plain_trainer(model, tmp_path).train()):
        with pytest.raises(AdapterError, match="would leave them out"):
            action()
    with pytest.raises(AdapterError, match="takes no more"):
        peft.get_peft_model(model, prompt_config())
    with_lora = trained_adapter(model, lora_config())
    both_ways(with_lora, tmp_path)
    assert_near(logits(load(tmp_path / "adapter")), logits(with_lora))


def edit_block(out, **changes):
    fields = json.loads((out / "config.json").read_text())
    fields["trl_gqa_adapter"].update(changes)
    (out / "config.json").write_text(json.dumps(fields))


def drop_a_tensor(out):
    save_file(dict(list(load_file(out / "prompts.safetensors").items())[1:]), out / "fewer")
    (out / "fewer").replace(out / "prompts.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda out: (out / "prompts.safetensors").unlink(), "prompts.safetensors"),
        (lambda out: (out / "prompts.safetensors").write_bytes(b"cut short"), "corrupt"),
        (drop_a_tensor, "lacks"),
        (lambda out: edit_block(out, format=2), "Upgrade"),
        (lambda out: edit_block(out, prompt_lengths={}), "does not list"),
    ],
)
def test_a_damaged_export_is_refused(exported, out, damage, message):
    damage(out)
    with pytest.raises((AdapterError, OSError), match=message):
        load(out)


def test_nothing_is_overwritten_or_left_half_written(base, tmp_path):
    model, diverged = trained_adapter(base, v2_config()), trained_adapter(base, v2_config())
    next(p for name, p in diverged.named_parameters() if "layers.2" in name and "adaption_up" in name).data /= 0
    (tmp_path / "empty").mkdir()
    (tmp_path / "full").mkdir()
    (tmp_path / "full/.keep").touch()
    before = sorted(tmp_path.rglob("*"))
    for each, name, message in [
        (model, "full", "not an empty folder"),
        (model, "full/.keep", "not an empty folder"),
        (diverged, "empty", "NaN or inf"),
        (diverged, "new/deep", "NaN or inf"),
    ]:
        with pytest.raises(AdapterError, match=message):
            export(each, tmp_path / name)
        assert sorted(tmp_path.rglob("*")) == before
    export(model, tmp_path / "empty")
    assert_near(logits(load(tmp_path / "empty")), logits(model))


def test_the_command_reports_in_one_line(tmp_path, capsys):
    assert main(["export", str(tmp_path), str(tmp_path / "out")]) == 1
    assert capsys.readouterr().err.count("\n") == 1 and not os.listdir(tmp_path)


MEASURE = """
import re, sys, trl_gqa_adapter.auto
from trl_gqa_adapter import export
def peak():
    return int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024
export(sys.argv[1], sys.argv[1] + "_out")  # a tiny one, which loads all the code
before = peak()
export(sys.argv[2], sys.argv[2] + "_out")
print(peak() - before)
"""


@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="reads Linux's count of memory")
def test_memory_stays_near_the_weights_size(base, tmp_path):
    shape = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 32, "vocab_size": 8192}
    large = load(save(tiny_model(**shape).bfloat16(), tmp_path / "base"), dtype="auto")
    size = (tmp_path / "base/model.safetensors").stat().st_size
    folders = [save(peft.get_peft_model(each, v2_config()), tmp_path / str(id(each))) for each in (base, large)]
    result = python("-c", MEASURE, *folders)
    assert int(result.stdout) < 1.3 * size
    bars = [line for line in re.split("[\r\n]", result.stderr) if "%|" in line]
    assert all(line.startswith("Exporting") for line in bars) and f"{size / 1e6:.0f}M/{size / 1e6:.0f}M" in bars[-1]


@pytest.mark.parametrize("folder", sorted((ROOT / "tests/fixtures").glob("export*")), ids=lambda folder: folder.name)
def test_an_export_of_an_earlier_release(folder, tmp_path):
    expected = load_file(folder / "expected.safetensors")
    assert_near(logits(load(shutil.copytree(folder, tmp_path / "copy")), expected["ids"]), expected["logits"])


def test_a_lora_that_is_merged_already_is_not_folded_again(base, out):
    model = trained_adapter(trained_adapter(base), lora_config())
    expected = logits(model)
    model.merge_adapter()
    export(model, out)
    assert_near(logits(load(out)), expected)
