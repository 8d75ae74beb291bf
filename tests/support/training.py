"""Real Trainer and TRL runs on tiny models, for every release in the matrix."""

import inspect
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import datasets
import tokenizers
import torch
import transformers
import trl
from tiny import VOCAB, tokens, trainable

from trl_gqa_adapter import NEFTuneCallback

ROOT = Path(__file__).parents[2]
TEXTS = [" ".join(f"w{token}" for token in row[: 4 + index].tolist()) for index, row in enumerate(tokens(8, 12))]
ROWS = [{"input_ids": row, "labels": row} for row in tokens(16, 12)]
PAIRS = {"prompt": [text + " " for text in TEXTS], "chosen": ["w5 w6"] * 8, "rejected": ["w7 w8"] * 8}
QUIET = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no", "logging_steps": 1}
SHORT = {**QUIET, "max_steps": 4, "per_device_train_batch_size": 2, "learning_rate": 1e-2, "bf16": False}
SHORT["ddp_find_unused_parameters"] = False  # its default does not go with reentrant checkpointing
QUANTIZATIONS = {
    "8bit": {"load_in_8bit": True},
    "4bit": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "4bit_in_bf16": {"load_in_4bit": True, "bnb_4bit_quant_storage": torch.bfloat16},
    "4bit_in_fp32": {"load_in_4bit": True, "bnb_4bit_quant_storage": torch.float32},
}


def word_tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCAB)}, unk_token="w1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    names = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w0", eos_token="w2", model_input_names=names
    )


def accepted_name(function, *names):
    return next(name for name in names if name in inspect.signature(function).parameters)


def evaluate_every(steps):
    name = accepted_name(transformers.TrainingArguments, "eval_strategy", "evaluation_strategy")
    return {name: "steps", "eval_steps": steps}


def plain_trainer(model, folder, callbacks=(), batch=None, model_init=None, **options):
    """With a `batch`, every step trains on exactly that."""
    args = transformers.TrainingArguments(str(folder), **{**SHORT, "remove_unused_columns": False, **options})
    collator = None if batch is None else lambda _: {"labels": batch.get("input_ids"), **batch}
    return transformers.Trainer(model, args, collator, ROWS, ROWS[:4], callbacks=list(callbacks), model_init=model_init)


def sft_trainer(model, folder, peft_config=None, callbacks=(), packing=False, **options):
    data_options = {"packing": packing, "dataset_text_field": "text"}
    common = {"train_dataset": datasets.Dataset.from_dict({"text": TEXTS * 4}), "callbacks": list(callbacks)}
    common[accepted_name(trl.SFTTrainer.__init__, "processing_class", "tokenizer")] = word_tokenizer()
    if not hasattr(trl, "SFTConfig"):
        args = transformers.TrainingArguments(str(folder), **{**SHORT, **options})
        return trl.SFTTrainer(model, args, peft_config=peft_config, max_seq_length=32, **data_options, **common)
    data_options[accepted_name(trl.SFTConfig, "max_length", "max_seq_length")] = 32
    args = trl.SFTConfig(str(folder), **{**SHORT, **data_options, **options})
    return trl.SFTTrainer(model, args, peft_config=peft_config, **common)


def trl_trainer(method, model, columns, folder, peft_config=None, tokenizer=None, **options):
    extras = {"reward_funcs": lambda completions, **_: [float(sum(map(ord, text)) % 7) for text in completions]}
    return getattr(trl, f"{method}Trainer")(
        model,
        args=getattr(trl, f"{method}Config")(str(folder), **{**SHORT, **options}),
        train_dataset=datasets.Dataset.from_dict(columns),
        processing_class=tokenizer or word_tokenizer(),
        peft_config=peft_config,
        callbacks=[NEFTuneCallback(0 if method == "DPO" else 5)],
        **(extras if method == "GRPO" else {}),
    )


def snapshot(model):
    return {name: parameter.detach().clone() for name, parameter in trainable(model).items()}


def assert_same(actual, expected):
    assert expected and actual.keys() == expected.keys()
    assert all(torch.equal(actual[name], expected[name]) for name in expected)


def assert_adapter_learns(trainer):
    before = {name: value for name, value in snapshot(trainer.model).items() if "adaption_" in name}
    trainer.train()
    after = snapshot(trainer.model)
    assert before
    for name, value in before.items():
        assert after[name].dtype == torch.float32 and after[name].isfinite().all()
        assert (after[name] != value).float().mean() > 0.99, name


@contextmanager
def first_layer_inputs(model):
    """Collects (the first layer's input, whether gradients were on) for each pass."""
    seen = []
    layer = next(module for name, module in model.named_modules() if name.endswith(("layers.0", "h.0", "block.0")))

    def record(module, args, kwargs):
        seen.append(((args[0] if args else kwargs["hidden_states"]).detach(), torch.is_grad_enabled()))

    with layer.register_forward_pre_hook(record, with_kwargs=True):
        yield seen


def python(*arguments, cwd=None, check=True, environment=None, timeout=900, typed=None):
    environment = {**os.environ, "PYTHONIOENCODING": "utf-8", "CUDA_VISIBLE_DEVICES": "", **(environment or {})}
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(
        command, cwd=cwd, env=environment, input=typed, capture_output=True, encoding="utf-8", timeout=timeout
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def visible_gpu(device_type):
    """The environment that shows a process the first GPU, or none."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    return {"CUDA_VISIBLE_DEVICES": first if device_type == "cuda" else ""}


def torchrun(*arguments, **options):
    """Two processes on loopback, on a port that the system picks."""
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return python("-m", "torch.distributed.run", "--nproc_per_node=2", *loopback, *arguments, **options)
