"""A property: over random set-ups, a live model, its export and its saved adapter's export are one model."""

import copy
import random

import peft
import pytest
import torch
import transformers
from tiny import IDS, VOCAB, assert_near, logits, lora_config, needs, pretend_trained, save, since, tiny_model
from training import QUIET, TEXTS, trl_trainer, word_tokenizer

from trl_gqa_adapter import LlamaAdapterConfig, LlamaAdapterV2Config, export

pytestmark = needs("4.57", "export")

CLASSES = {
    "CAUSAL_LM": transformers.AutoModelForCausalLM,
    "SEQ_CLS": transformers.AutoModelForSequenceClassification,
    "TOKEN_CLS": transformers.AutoModelForTokenClassification,
    "FEATURE_EXTRACTION": transformers.AutoModel,
    None: transformers.AutoModelForCausalLM,
}
LINEAR_ROPE = {"rope_type": "linear", "factor": 4.0}
OVERRIDES = [
    {"pad_token_id": 5},
    {"rms_norm_eps": 0.3},
    {"id2label": {0: "ham", 1: "spam", 2: "eggs"}, "label2id": {"ham": 0, "spam": 1, "eggs": 2}},
    {"rope_parameters": {**LINEAR_ROPE, "rope_theta": 50.0}} if since("5.0") else {"rope_scaling": LINEAR_ROPE},
]


def random_base(draw, task, folder):
    stored = tiny_model(draw(["llama", "qwen2"]), tie_word_embeddings=draw([True, False]))
    tokenizer = word_tokenizer()
    tokenizer.chat_template = "the base's"
    tokenizer.save_pretrained(save(stored.to(draw([torch.float32, torch.bfloat16])), folder))
    overrides = {name: value for each in OVERRIDES if draw([True, False]) for name, value in each.items()}
    dtype = draw([torch.float32, torch.float32, torch.bfloat16, torch.float16])
    return lambda: CLASSES[task].from_pretrained(folder, dtype=dtype, **overrides)


def random_config(draw, task, extras):
    make = draw([LlamaAdapterConfig, LlamaAdapterV2Config, LlamaAdapterV2Config])
    return make(task_type=task, adapter_layers=draw([1, 2] if make is LlamaAdapterConfig else [0, 2]), **extras)


def random_model(draw, task, folder):
    load_base, tokenizer, extras = random_base(draw, task, folder / "base"), word_tokenizer(), {}
    base, name, stack = load_base(), draw(["default", "sft"]), draw([None, None, "over_lora", "under_lora"])
    if task == "CAUSAL_LM":
        extras = draw([{}, {"modules_to_save": ["lm_head"]}, {"trainable_token_indices": [7, 8]}])
        if draw([True, False]):
            tokenizer.add_special_tokens({"pad_token": "<pad>"})
            base.resize_token_embeddings(VOCAB + 1)
            base.config.pad_token_id, stack = VOCAB, None
    config = random_config(draw, task, extras)
    if stack:
        lora = lora_config(task_type=task, target_modules=["k_proj", "down_proj"])
        lower, config = (lora, config) if stack == "over_lora" else (config, lora)
        lower_folder = save(pretend_trained(peft.get_peft_model(load_base(), lower)), folder / "lower")
        base = peft.PeftModel.from_pretrained(base, lower_folder, adapter_name="lower")
    model = pretend_trained(peft.get_peft_model(base, config, adapter_name=name), name)
    if model.can_generate():
        model.generation_config.eos_token_id = draw([2, [2, 7], [9, 2, 7]])
    tokenizer.chat_template = draw(["the trained one", "{{ messages[-1].content }} w2"])
    return model, name, tokenizer


@torch.no_grad()
def outputs(model):
    """In fp32, so that only the rounding of the weights counts."""
    ids, mask = IDS.clone(), torch.ones_like(IDS)
    ids[0, 6:], mask[0, 6:] = model.config.pad_token_id, 0
    in_fp32 = model if model.dtype == torch.float32 else copy.deepcopy(model).float()
    return in_fp32.eval()(input_ids=ids, attention_mask=mask)[0]


@pytest.mark.parametrize("seed", range(40))
def test_the_live_model_and_both_exports_agree(seed, tmp_path):
    draw = random.Random(seed).choice
    task = draw(["CAUSAL_LM", "CAUSAL_LM", "SEQ_CLS", *CLASSES])
    model, name, tokenizer = random_model(draw, task, tmp_path)
    args = transformers.TrainingArguments(str(tmp_path / "run"), **QUIET)
    trainer = transformers.Trainer(model, args, processing_class=tokenizer)
    draw([trainer.save_model, lambda: save(model, tmp_path / "run")])()

    dtype = draw(["float32", "float32", "bfloat16", "float16", "auto"])
    export(model, tmp_path / "live", dtype=dtype)
    export(tmp_path / "run" / ("" if name == "default" else name), tmp_path / "saved", dtype=dtype)

    stored = transformers.AutoConfig.from_pretrained(tmp_path / "base").dtype
    for folder, default in (("live", model.dtype), ("saved", stored)):
        exported, report = CLASSES[task].from_pretrained(tmp_path / folder, dtype="auto", output_loading_info=True)
        assert not any(report.values()) and exported.dtype == getattr(torch, dtype, default)
        is_exact = exported.dtype == model.dtype == torch.float32
        assert_near(outputs(exported), outputs(model), 1e-4 if is_exact else 0.05)
        assert exported.config.id2label == model.config.id2label
        assert transformers.AutoTokenizer.from_pretrained(tmp_path / folder).chat_template == tokenizer.chat_template
        if model.can_generate():
            assert exported.generation_config.eos_token_id == model.generation_config.eos_token_id


@pytest.mark.parametrize("from_folder", [False, True])
def test_a_wider_dtype_loses_nothing_to_the_bases(from_folder, tmp_path):
    base = CLASSES[None].from_pretrained(save(tiny_model().bfloat16(), tmp_path / "base"), dtype="auto")
    model = pretend_trained(peft.get_peft_model(base, LlamaAdapterV2Config()))
    source = save(model, tmp_path / "adapter") if from_folder else model
    export(source, tmp_path / "out", dtype=torch.float32, tokenizer=word_tokenizer())
    assert model.dtype == torch.bfloat16
    assert_near(logits(CLASSES[None].from_pretrained(tmp_path / "out")), logits(model.float()))


@pytest.mark.parametrize("method", ["SFT", "Reward"])
def test_trls_own_changes_to_the_model(method, tmp_path):
    """SFTTrainer adds a template's tokens and trains their rows, and RewardTrainer sets the padding id."""
    tokenizer, donor = word_tokenizer(), word_tokenizer()
    tokenizer.pad_token = "w5"
    tokenizer.save_pretrained(base := save(tiny_model(pad_token_id=None), tmp_path / "base"))
    donor.add_special_tokens({"eos_token": "<end>"})
    donor.chat_template = "{% for each in messages %}{{ each.content }} <end> {% endfor %}"
    donor.save_pretrained(tmp_path / "donor")
    chats = [[{"role": role, "content": text} for role in ("user", "assistant")] for text in TEXTS]
    task, columns, options = {
        "SFT": ("CAUSAL_LM", {"messages": chats}, {"chat_template_path": str(tmp_path / "donor")}),
        "Reward": ("SEQ_CLS", {"chosen": TEXTS, "rejected": TEXTS[::-1]}, {}),
    }[method]
    config = LlamaAdapterV2Config(task)
    trainer = trl_trainer(method, base, columns, tmp_path / "run", config, tokenizer, learning_rate=1e-3, **options)
    trainer.train()
    trainer.save_model()
    for name, source in (("live", trainer.model), ("saved", tmp_path / "run")):
        export(source, tmp_path / name)
        exported = CLASSES[task].from_pretrained(tmp_path / name)
        assert_near(outputs(exported), outputs(trainer.model))
        assert method == "Reward" or VOCAB in torch.tensor(exported.generation_config.eos_token_id)
