"""An export's tokenizer, stop tokens, other files and folder."""

import copy
import json
import os
import re
import shutil
import sys

import peft
import pytest
import transformers
from tiny import VOCAB, assert_near, logits, lora_config, needs, save, tiny_model, trained_adapter, v2_config
from training import QUIET, TEXTS, python, trl_trainer, word_tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

from trl_gqa_adapter import AdapterError, export
from trl_gqa_adapter.__main__ import main

pytestmark = needs("4.57", "export")
load = AutoModelForCausalLM.from_pretrained


def with_template(template):
    tokenizer = word_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


def trainer_of(model, template, folder):
    args = transformers.TrainingArguments(str(folder), **QUIET)
    return transformers.Trainer(model, args, processing_class=with_template(template))


def exported_template(source, folder, **options):
    export(source, folder, **options)
    return AutoTokenizer.from_pretrained(folder).chat_template


@pytest.fixture
def own_base(base_folder, tmp_path):
    return shutil.copytree(base_folder, tmp_path / "base")


def test_each_named_adapter_has_its_own_trainers_tokenizer(base, tmp_path):
    model = peft.get_peft_model(base, v2_config(), adapter_name="a")
    trainer_of(model, "first", tmp_path / "unused")
    model.add_adapter("b", v2_config())
    model.set_adapter("b")
    trainer_of(model, "second", tmp_path / "run").save_model()
    for name, template in (("a", "first"), ("b", "second")):
        model.set_adapter(name)
        assert exported_template(copy.deepcopy(model), tmp_path / f"live_{name}") == template
        assert exported_template(tmp_path / "run" / name, tmp_path / f"saved_{name}") == template


def test_the_folder_above_counts_for_a_named_adapter_alone(base, tmp_path):
    save(peft.get_peft_model(copy.deepcopy(base), v2_config(), adapter_name="sft"), tmp_path / "run")
    with_template("the run's").save_pretrained(tmp_path / "run")
    assert exported_template(tmp_path / "run/sft", tmp_path / "named") == "the run's"
    unrelated = save(trained_adapter(base, v2_config()), tmp_path / "run/other")
    assert exported_template(unrelated, tmp_path / "unrelated") is None
    base.add_adapter(v2_config())
    assert exported_template(save(base, tmp_path / "run/in_place"), tmp_path / "unrelated_too") is None
    assert exported_template(unrelated, tmp_path / "given", tokenizer=tmp_path / "run") == "the run's"


def test_a_tokenizer_follows_an_adapters_tensors_and_not_its_config(base, base_folder, tmp_path):
    with_template("theirs").save_pretrained(folder := save(trained_adapter(base, v2_config()), tmp_path / "theirs"))
    loaded = peft.PeftModel.from_pretrained(load(base_folder), folder)
    assert exported_template(copy.deepcopy(loaded), tmp_path / "loaded") == "theirs"
    assert exported_template(save(loaded, tmp_path / "saved_again"), tmp_path / "again") == "theirs"
    assert exported_template(load(folder), tmp_path / "in_place") == "theirs"
    assert exported_template(trained_adapter(base, loaded.peft_config["default"]), tmp_path / "new") is None
    assert exported_template(trained_adapter(loaded, lora_config()), tmp_path / "stack") == "theirs"


def test_answers_stop_at_the_templates_end_of_turn(own_base, tmp_path):
    """TRL 1.21 adds that token to the live generation config, and 0.26 does not."""
    tokenizer = with_template("{% for each in messages %}{{ each.content }} w7 {% endfor %}")
    tokenizer.add_special_tokens({"additional_special_tokens": ["w7"]})
    chats = [[{"role": role, "content": text} for role in ("user", "assistant")] for text in TEXTS]
    trainer = trl_trainer("SFT", str(own_base), {"messages": chats}, tmp_path / "run", v2_config(), tokenizer)
    trainer.save_model()
    for number, source in enumerate((trainer.model, tmp_path / "run")):
        export(source, tmp_path / str(number))
        assert load(tmp_path / str(number)).generation_config.eos_token_id == [2, 7]


def test_a_template_that_refuses_a_plain_chat(base, out):
    with pytest.warns(UserWarning, match="end of turn is unknown"):
        export(trained_adapter(base), out, tokenizer=with_template("{{ raise_exception('Give a system message') }}"))
    assert load(out).generation_config.eos_token_id == 2


def test_quirks_of_the_bases_side_files(own_base, out, tmp_path):
    (own_base / "generation_config.json").write_text(json.dumps({"temperature": 0.6, "do_sample": False}))
    (own_base / "preprocessor_config.json").write_text(json.dumps({"processor_class": "NoSuchProcessor"}))
    (own_base / "tokenizer.json").write_text("{}")
    model = trained_adapter(load(own_base), v2_config())
    with pytest.warns(UserWarning, match="copied as the base has them"):
        export(save(model, tmp_path / "adapter"), out)
    assert_near(logits(load(out)), logits(model))
    assert load(out).generation_config.temperature == 0.6 and (out / "preprocessor_config.json").exists()


def test_the_adapters_own_damaged_tokenizer_is_refused(base, out, tmp_path):
    word_tokenizer().save_pretrained(folder := save(trained_adapter(base), tmp_path / "adapter"))
    os.truncate(f"{folder}/tokenizer.json", 100)
    with pytest.raises(AdapterError, match="tokenizer in .*adapter cannot be loaded"):
        export(folder, out)


def test_files_that_belong_with_the_model_and_no_others(own_base, out, tmp_path):
    wanted = [
        "modules.json",
        "1_Pooling/config.json",
        "2_Dense/model.safetensors",
        "sentence_bert_config.json",
        "LICENSE",
    ]
    stale = ["consolidated.safetensors", "model.gguf", "onnx/model.onnx", "original/consolidated.pth", "params.json"]
    for name in wanted + stale:
        (own_base / name).parent.mkdir(exist_ok=True)
        (own_base / name).write_text(name)
    model = trained_adapter(transformers.AutoModel.from_pretrained(own_base), v2_config(task_type=None))
    export(save(model, tmp_path / "adapter"), out)
    assert [(out / name).read_text() for name in wanted] == wanted
    assert not any((out / name).exists() for name in stale)


@pytest.mark.parametrize("adapter_layers", [0, 2])
def test_the_readme_loads_it(base, adapter_layers, out):
    export(model := trained_adapter(base, v2_config(adapter_layers=adapter_layers)), out)
    (code,) = re.findall(r"```python\n(.*?)```", (out / "README.md").read_text(), re.DOTALL)
    assert ("trl_gqa_adapter" in code) == bool(adapter_layers)
    exec(code.replace("path/to/this/folder", str(out)), namespace := {})
    assert_near(logits(namespace["model"]), logits(model))


def test_the_leftover_of_a_killed_export_is_named(base, tmp_path, capfd):
    folder = save(trained_adapter(base), tmp_path / "adapter")
    for leftover, target, code in (("out/.unfinished-export-x", "out", 1), (".unfinished-export-new-x", "new", 0)):
        (tmp_path / leftover).mkdir(parents=True)
        capfd.readouterr()
        assert main(["export", folder, str(tmp_path / target)]) == code
        assert f"{leftover} is left from an export that was killed" in capfd.readouterr().err.splitlines()[0]


FILES_OF_100_KB = """
import resource, signal, sys
from trl_gqa_adapter.__main__ import main
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="limits the size of a file as POSIX does")
def test_a_full_disk_gets_one_line(tmp_path, out):
    word_tokenizer().save_pretrained(stored := save(tiny_model(vocab_size=8 * VOCAB), tmp_path / "base"))
    folder = save(trained_adapter(load(stored)), tmp_path / "adapter")
    result = python("-c", FILES_OF_100_KB, "export", folder, out, check=False)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "Is the disk full?" in result.stderr.splitlines()[-1] and sorted(os.listdir(tmp_path)) == ["adapter", "base"]
