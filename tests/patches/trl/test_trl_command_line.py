"""TRL's own scripts and parser, with `gqa_adapter`."""

import json
import math
import pickle
import runpy
import sys
from importlib import resources

import peft
import pytest
import torch
import trl
import yaml
from tiny import (
    VOCAB,
    assert_far,
    assert_near,
    logits,
    lora_config,
    needs,
    save,
    trained_adapter,
    v2_config,
)
from training import PAIRS, ROOT, TEXTS, python, trl_trainer, word_tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from trl_gqa_adapter import AdapterError, LlamaAdapterConfig, LlamaAdapterV2Config
from trl_gqa_adapter.tuner.record import record_of

pytestmark = needs("4.57", "today's TRL")

COLUMNS = {
    "sft": {"text": TEXTS},
    "dpo": PAIRS,
    "kto": {"prompt": PAIRS["prompt"], "completion": ["w5 w6", "w7 w8"] * 4, "label": [True, False] * 4},
    "grpo": {"prompt": TEXTS},
    "reward": {"chosen": TEXTS, "rejected": TEXTS[::-1]},
}
SETTINGS = {"max_steps": 2, "learning_rate": 1e-3, "per_device_train_batch_size": 2, "logging_steps": 1}
SETTINGS |= {"use_cpu": True, "bf16": False, "report_to": "none", "gqa_adapter": "llama_adapter_v2"}
ROLLOUTS = {"reward_funcs": ["rewards.by_letters"], "num_generations": 2, "max_completion_length": 4, "beta": 0.1}


@pytest.fixture
def settings(tmp_path, base_folder):
    def write(command, **changes):
        (data := tmp_path / f"{command}_rows").mkdir(exist_ok=True)
        rows = (dict(zip(COLUMNS[command], row, strict=True)) for row in zip(*COLUMNS[command].values(), strict=True))
        (data / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
        fields = {"model_name_or_path": base_folder, "dataset_name": str(data), "output_dir": str(tmp_path / command)}
        fields |= {**SETTINGS, **(ROLLOUTS if command == "grpo" else {}), **changes}
        (file := tmp_path / f"{command}.yaml").write_text(yaml.safe_dump(fields))
        return str(file)

    return write


@pytest.fixture
def run_script(settings, tmp_path, monkeypatch):
    """In this process, as `trl COMMAND` would in another. Returns the folder and the logs."""
    (tmp_path / "rewards.py").write_text(
        "def by_letters(completions, **_): return [sum(map(ord, c)) % 7 for c in completions]"
    )
    monkeypatch.syspath_prepend(tmp_path)

    def run(command, **changes):
        monkeypatch.setattr(sys, "argv", [command, "--config", settings(command, **changes)])
        runpy.run_path(str(resources.files("trl.scripts") / f"{command}.py"), run_name="__main__")
        state = json.loads((tmp_path / command / "checkpoint-2/trainer_state.json").read_text())
        return str(tmp_path / command), state["log_history"]

    return run


def parse(*arguments):
    return trl.TrlParser(trl.ModelConfig).parse_args_and_config(list(map(str, arguments)))[0]


@pytest.mark.parametrize("command", COLUMNS)
def test_each_script_trains_the_adapter(run_script, command):
    folder, history = run_script(command, use_peft=True, gqa_adapter_len=3, gqa_adapter_layers=2)
    config, tensors = peft.PeftConfig.from_pretrained(folder), peft.load_peft_weights(folder)
    assert type(config) is LlamaAdapterV2Config and (config.adapter_len, config.adapter_layers) == (3, 2)
    assert all(tensor.any() for tensor in tensors.values()) and history[0]["adapter_scale"] > 0
    assert ("base_model.model.score.weight" in tensors) == (command == "reward")


@pytest.mark.parametrize(
    ("name", "expected"), [("adaption_prompt", peft.AdaptionPromptConfig), ("llama_adapter", LlamaAdapterConfig)]
)
def test_the_other_methods_need_no_sizes(run_script, name, expected):
    config = peft.PeftConfig.from_pretrained(run_script("sft", gqa_adapter=name)[0])
    assert type(config) is expected and (config.adapter_len, config.adapter_layers) == (10, 1)


@pytest.fixture
def first_stage(base_folder, tmp_path):
    """An adapter with an added token, beside its own tokenizer."""
    base, tokenizer = AutoModelForCausalLM.from_pretrained(base_folder), word_tokenizer()
    tokenizer.add_tokens(["<new>"])
    base.resize_token_embeddings(VOCAB + 1)
    model = trained_adapter(base, v2_config(trainable_token_indices=[VOCAB]))
    tokenizer.save_pretrained(folder := save(model, tmp_path / "first"))
    return folder, logits(model)


@pytest.mark.parametrize("command", ["sft", "dpo", "kto", "grpo"])
def test_a_run_goes_on_from_the_adapter_that_it_is_given(run_script, first_stage, base_folder, command):
    folder, history = run_script(command, model_name_or_path=first_stage[0], learning_rate=1e-4)
    model = peft.AutoPeftModelForCausalLM.from_pretrained(folder)
    assert model.peft_config["default"].base_model_name_or_path == base_folder
    assert len(AutoTokenizer.from_pretrained(folder)) == VOCAB + 1
    assert_near(logits(model), first_stage[1], 0.05)
    assert_far(logits(model), first_stage[1])
    # The reference is the adapter as it came, so the first step finds the policy equal to it.
    key, at_the_reference = {"dpo": ("loss", math.log(2)), "kto": ("loss", 0.5)}.get(command, ("kl", 0))
    assert history[0].get(key, 0) == pytest.approx(at_the_reference, abs=1e-3)
    assert command == "sft" or history[1][key] != history[0][key]


@pytest.fixture
def continuing(first_stage, tmp_path):
    """Makes a trainer as TRL's scripts do."""

    def make(method, columns, **options):
        arguments = trl.ModelConfig(first_stage[0], gqa_adapter="llama_adapter_v2")
        model = AutoModelForCausalLM.from_pretrained(arguments.model_name_or_path)
        return trl_trainer(method, model, columns, tmp_path / "run", trl.get_peft_config(arguments), **options)

    return make


@pytest.mark.parametrize(
    ("method", "options", "names"),
    [
        ("SFT", {}, ["default"]),
        ("DPO", {}, ["default", "ref"]),
        ("DPO", {"precompute_ref_log_probs": True}, ["default", "ref"]),
        ("GRPO", {"num_generations": 2, "max_completion_length": 2, "beta": 0.0}, ["default"]),
        ("GRPO", {"num_generations": 2, "max_completion_length": 2, "beta": 0.1}, ["default", "ref"]),
    ],
)
def test_the_reference_is_a_named_adapter_where_one_is_needed(continuing, first_stage, method, options, names):
    trainer = continuing(method, COLUMNS[method.lower()], max_steps=1, **options)
    trainer.train()
    model = trainer.model.eval()
    assert list(model.peft_config) == list(record_of(model).adapters) == names and model.active_adapter == "default"
    assert method != "DPO" or trainer.state.log_history[0]["loss"] == pytest.approx(math.log(2), abs=1e-3)
    with model.disable_adapter():
        disabled = logits(model)
    if "ref" in names:
        model.set_adapter("ref")
        assert_near(logits(model), first_stage[1])
    assert_near(disabled, logits(model.unload()))


def test_a_model_config_changes_nothing_for_the_rest_of_the_process(first_stage):
    arguments = trl.ModelConfig(first_stage[0], gqa_adapter="llama_adapter_v2")
    assert AutoConfig.from_pretrained(arguments.model_name_or_path).model_type == "llama"
    with pytest.raises((OSError, ValueError)):
        AutoConfig.from_pretrained(first_stage[0])
    assert pickle.loads(pickle.dumps(arguments)) == arguments


def test_a_reward_model_goes_on_from_an_sft_adapter(run_script, base_folder, tmp_path):
    first = save(trained_adapter(AutoModelForCausalLM.from_pretrained(base_folder), v2_config()), tmp_path / "first")
    before = peft.load_peft_weights(first)
    after = peft.load_peft_weights(run_script("reward", model_name_or_path=first, learning_rate=1e-6)[0])
    assert after.keys() - before.keys() == {"base_model.model.score.weight"}
    assert_near({key: after[key] for key in before}, before, 0.01)


def test_a_lora_in_model_name_or_path_is_stacked_on(run_script, base_folder, tmp_path):
    lora = save(trained_adapter(AutoModelForCausalLM.from_pretrained(base_folder), lora_config()), tmp_path / "lora")
    with pytest.raises(AdapterError, match="trained over the LORA adapter"):
        peft.AutoPeftModelForCausalLM.from_pretrained(run_script("sft", model_name_or_path=lora)[0])


def test_without_the_key_nothing_changes():
    assert trl.get_peft_config(parse()) is None
    assert trl.get_peft_config(parse("--use_peft", "--lora_r", 4)).r == 4


@pytest.mark.parametrize(
    ("fields", "flags", "message"),
    [
        ({"lora_r": 16}, [], "lora_r would have no effect"),
        ({}, ["--lora-alpha=32"], "lora_alpha would"),
        ({"use_dora": True}, [], "use_dora would"),
        ({"gqa_adapter": "lora"}, [], "must be one of"),
        ({"gqa_adapter": None, "gqa_adapter_len": 5}, [], "without gqa_adapter"),
        ({"model_name_or_path": str(ROOT / "tests/fixtures/format1_peft_0.22.0")}, [], "gqa_adapter: llama_adapter\\."),
    ],
)
def test_settings_that_would_be_ignored_are_refused(tmp_path, fields, flags, message):
    (tmp_path / "run.yaml").write_text(yaml.safe_dump({"gqa_adapter": "llama_adapter_v2", **fields}))
    with pytest.raises(AdapterError, match=message):
        parse("--config", tmp_path / "run.yaml", *flags)


def test_the_trl_command_under_run(settings, tmp_path):
    python("-m", "trl_gqa_adapter", "run", "trl", "sft", "--config", settings("sft"))
    assert all(map(torch.any, peft.load_peft_weights(str(tmp_path / "sft")).values()))
