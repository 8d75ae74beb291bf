"""The example scripts, end to end."""

import json
import re
import runpy
import shlex
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file
from text import tokenize_pairs
from tiny import needs, save, tiny_model
from training import ROOT, python, torchrun

EXAMPLES = ROOT / "examples"
newest = needs("5.27", "the recipes")
ROWS = [
    {"instruction": f"질문 {i} {{x}}", "input": f"日本語の質問{i}" * (i % 3 + 1), "output": f"答え 답 {i}"}
    for i in range(8)
]


@pytest.fixture(scope="module")
def byte_tokenizer():
    alphabet = ["<pad>", "<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    names = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", model_input_names=names)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, byte_tokenizer):
    folder = tmp_path_factory.mktemp("examples")
    byte_tokenizer.save_pretrained(save(tiny_model(vocab_size=259, max_position_embeddings=512), folder / "model"))
    (folder / "rows.json").write_text(json.dumps(ROWS, ensure_ascii=False), encoding="utf-8")
    return folder / "model", folder / "rows.json"


@pytest.fixture
def run(monkeypatch, capsys):
    def run_script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run_script


def held_out_losses(output):
    return [float(loss) for loss in re.findall(r"Held-out loss \w+: ([\d.]+)", output)]


def test_only_the_answer_is_learned(byte_tokenizer):
    (row,) = tokenize_pairs(byte_tokenizer, ["質問", "x" * 40], ["답변", "y"], max_length=32)
    assert byte_tokenizer.decode(row["input_ids"]) == "質問답변</s>"
    assert byte_tokenizer.decode([label for label in row["labels"] if label != -100]) == "답변</s>"
    (cut,) = tokenize_pairs(byte_tokenizer, ["q"], ["abcdef"], max_length=4, train_on_prompt=True, end_cut_rows=True)
    assert byte_tokenizer.decode(cut["labels"]) == "qab</s>"


@needs("4.57", "today's SFTConfig")
def test_sft(run, inputs, tmp_path):
    output = run("sft.py", "--model_name_or_path", inputs[0], "--output_dir", tmp_path, "--max_steps", 8)
    before, after = held_out_losses(output)
    assert after < before and "Reloaded" in output
    assert (tmp_path / "adapter_model.safetensors").exists()
    assert (tmp_path / "loss.png").exists() == bool(find_spec("matplotlib"))
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path)
    prompt = saved.apply_chat_template(
        [{"role": "user", "content": "Why?"}], add_generation_prompt=True, tokenize=False
    )
    assert prompt == "### Instruction:\nWhy?\n### Response:"


QUESTION, ANSWER = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}


@needs("4.57", "today's SFTConfig")
@pytest.mark.parametrize(
    ("row", "shown"),
    [
        ({"text": "Why? Well, because of that."}, "\nWhy? Well,"),
        ({"messages": [QUESTION, ANSWER]}, "[user]Why?[assistant]"),
        ({"prompt": [QUESTION], "completion": [ANSWER]}, "[user]Why?[assistant]"),
        ({"prompt": "Why?", "completion": "So."}, "[user]Why?[assistant]"),
    ],
)
def test_sft_uses_the_models_chat_template(run, inputs, tmp_path, row, shown):
    model = shutil.copytree(inputs[0], tmp_path / "model")
    turns = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    (model / "chat_template.jinja").write_text(turns + "{{ '[assistant]' if add_generation_prompt else eos_token }}")
    (tmp_path / "rows.jsonl").write_text((json.dumps(row) + "\n") * 5)
    files = ["--model_name_or_path", model, "--dataset_name", tmp_path / "rows.jsonl", "--output_dir", tmp_path / "out"]
    output = run("sft.py", *files, "--adapter_layers", 2)
    before, after = held_out_losses(output)
    assert after < before and shown in output.partition("Reloaded")[2] and "###" not in output


@needs("4.57", "today's SFTConfig")
@pytest.mark.parametrize(("flag", "message"), [("--dataset_name", "no such file"), ("--prompt_column", "no column")])
def test_sft_checks_the_data_before_the_model(run, flag, message):
    with pytest.raises(SystemExit, match=f"^error: .*{message}.*$"):
        run("sft.py", "--model_name_or_path", "/no/model", flag, "absent.csv")


@pytest.mark.real_model
def test_sft_on_the_real_model(tmp_path):
    before, after = held_out_losses(python(EXAMPLES / "sft.py", cwd=tmp_path).stdout)
    assert after < 0.7 * before


def readme_blocks():
    return re.findall(r"```(\w+)\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.real_model
def test_the_readme_as_written(tmp_path):
    """All but its first block, which installs the package and starts these tests."""
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    for kind, code in readme_blocks()[1:]:
        program, *arguments = shlex.split(code) if kind == "sh" else (None, "-c", code)
        script = [] if program is None else [Path(sys.executable).with_name(program)]
        output = python(*script, *arguments, cwd=tmp_path).stdout
        if "sft" in code.lower():
            assert len(re.findall(r"'adapter_scale': '?0\.0*[1-9]", output)) >= 1
    assert output.startswith("Answer: ")  # as the training rows do


@newest
@pytest.mark.parametrize("quantized", [True, False])
def test_mistral_recipe(run, inputs, tmp_path, quantized):
    files = ["--model_name_or_path", inputs[0], "--dataset_name", inputs[1], "--output_dir", tmp_path]
    small = ["--adapter_layers", 2, "--num_train_epochs", 2, "--max_new_tokens", 3]
    output = run("mistral_llama_adapter.py", *files, *small, "--load_in_8bit", quantized)
    assert (
        "trainable params: 1,282 " in output and "日本語の質問0" in output and re.search(r"original +\| tuned", output)
    )
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-1", "checkpoint-2"]
    assert all(tensor.any() for tensor in load_file(tmp_path / "adapter_model.safetensors").values())


def lora_flags(inputs, folder):
    files = ["--base_model", inputs[0], "--data-path", inputs[1], "--output-dir", folder]
    return [*files, "--batch_size", 4, "--warmup-steps", 0, "--lora_target_modules", "[gate_proj, up_proj]"]


@newest
def test_lora_recipe_and_its_noise_alpha(run, inputs, tmp_path):
    def train(name, *flags):
        run("llama_neftune_lora.py", *lora_flags(inputs, tmp_path / name), "--group_by_length", "True", *flags)
        tensors = load_file(tmp_path / name / "adapter_model.safetensors")
        assert {key.split(".")[-3] for key in tensors} == {"gate_proj", "up_proj"}
        return torch.cat([tensor.flatten() for tensor in tensors.values()])

    default = train("default")
    assert torch.equal(default, train("same", "--noise-alpha", 15, "--train_on_inputs", "False"))
    assert not torch.equal(default, train("quiet", "--noise_alpha", 0))
    assert not torch.equal(default, train("default", "--resume_from_checkpoint", "True", "--num_epochs", 2))


@newest
def test_lora_recipe_under_torchrun(inputs, tmp_path):
    flags = [*lora_flags(inputs, tmp_path), "--load_in_8bit", "False", "--num_epochs", 1]
    torchrun(EXAMPLES / "llama_neftune_lora.py", *flags)
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-2"]  # 8 rows in global batches of 4


@newest
@pytest.mark.parametrize(
    "flags",
    [["--micro_batch_size", 3], ["--train_on_inputs", "maybe"], ["--lora_r", 0], ["--resume_from_checkpoint", "x"]],
)
def test_lora_recipe_refuses_bad_flags(run, inputs, tmp_path, capsys, flags):
    with pytest.raises(SystemExit):
        run("llama_neftune_lora.py", *lora_flags(inputs, tmp_path), *flags)
    assert flags[0] in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.real_model
def test_the_readmes_path_from_a_base_model_stops_at_the_end_of_a_turn(tmp_path):
    """The base ends a text with <|endoftext|>, and this template ends a turn with <|im_end|>."""
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    template = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").chat_template
    (tmp_path / "chat.jinja").write_text(template, encoding="utf-8")
    *_, train, export, ask = (code for _, code in readme_blocks())
    train = train.replace("-Instruct", "").replace(
        "num_train_epochs=2", 'num_train_epochs=3, chat_template_path="chat.jinja"'
    )
    # The base's rows for its special tokens are untrained and nearly equal, so only a trained head can choose one.
    train = train.replace('task_type="CAUSAL_LM"', 'task_type="CAUSAL_LM", modules_to_save=["lm_head"]')
    python("-c", train, cwd=tmp_path)
    python("-m", "trl_gqa_adapter", *shlex.split(export)[1:], cwd=tmp_path)
    output = python("-c", ask.replace("max_new_tokens=24", "max_new_tokens=200"), cwd=tmp_path).stdout
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "outputs/chat-model").eos_token_id == [0, 2]
    assert output.strip().startswith("Answer: ") and len(output.split()) < 40 and "user" not in output
