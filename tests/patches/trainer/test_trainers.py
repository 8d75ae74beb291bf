"""Trainer and TRL's trainers, unchanged, with an adaption prompt."""

import copy
import math

import peft
import pytest
import torch
import transformers
import trl
from tiny import (
    IDS,
    assert_near,
    logits,
    lora_config,
    needs,
    new_adapter,
    pretend_trained,
    prompt_config,
    saved_prompts,
    since,
    trainable,
    trained_adapter,
    v2_config,
)
from training import (
    PAIRS,
    QUANTIZATIONS,
    TEXTS,
    assert_adapter_learns,
    assert_same,
    evaluate_every,
    first_layer_inputs,
    plain_trainer,
    sft_trainer,
    snapshot,
    trl_trainer,
    word_tokenizer,
)
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from trl_gqa_adapter import LlamaAdapterConfig, LlamaAdapterV2Config, NEFTuneCallback

current_trl = needs("0.26", "today's trainers", trl)
CONFIGS = [prompt_config, lambda: LlamaAdapterConfig(task_type="CAUSAL_LM", gate="per_head"), v2_config]


@pytest.mark.parametrize("packing", [False, True])
@pytest.mark.parametrize("make_config", CONFIGS)
def test_sft(base, tmp_path, packing, make_config):
    trainer = sft_trainer(copy.deepcopy(base), tmp_path, make_config(), [NEFTuneCallback], packing)
    with first_layer_inputs(trainer.model) as seen:
        assert_adapter_learns(trainer)
    assert not (seen[0][0][0, 0] == base.get_input_embeddings().weight).all(-1).any()
    trainer.save_model()
    assert_near(logits(peft.PeftModel.from_pretrained(base, str(tmp_path))), logits(trainer.model.eval()))


def with_spare_adapter(model, active):
    model.add_adapter("spare", prompt_config())
    model.set_adapter(active)
    return model


LAYOUTS = [
    lambda base: new_adapter(base, modules_to_save=["lm_head"]),
    lambda base: new_adapter(base, LlamaAdapterConfig(task_type="CAUSAL_LM")),
    lambda base: new_adapter(base, v2_config(modules_to_save=["input_layernorm"])),
    lambda base: with_spare_adapter(new_adapter(base), "default"),
    lambda base: with_spare_adapter(new_adapter(base), "spare"),
]
SAVING = {"save_strategy": "steps", "save_steps": 2, "weight_decay": 0.1}


@pytest.mark.parametrize("make_model", LAYOUTS)
def test_resume_is_exact(base, tmp_path, make_model):
    unbroken, resumed = make_model(base), make_model(base)
    plain_trainer(unbroken, tmp_path, [NEFTuneCallback], **SAVING).train()
    plain_trainer(resumed, tmp_path, [NEFTuneCallback], **SAVING).train(str(tmp_path / "checkpoint-2"))
    assert_same(snapshot(resumed), snapshot(unbroken))


@pytest.mark.parametrize("make_model", LAYOUTS)
def test_load_best_model_at_end(base, tmp_path, make_model):
    model, at_step = make_model(base), {}

    class Record(transformers.TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            at_step[state.global_step] = snapshot(model)

    worst_wins = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    options = {**SAVING, **evaluate_every(2), **worst_wins, "learning_rate": 1e-3, "label_names": ["labels"]}
    trainer = plain_trainer(model, tmp_path, [Record], {"input_ids": IDS}, **options)
    trainer.train()
    assert trainer.state.best_model_checkpoint.endswith("-2")
    assert_same(snapshot(model), at_step[2])


def test_a_cast_to_bf16_before_training_loses_nothing(base, tmp_path):
    model = trained_adapter(base)
    before = snapshot(model)
    for parameter in trainable(model).values():
        parameter.data = parameter.data.bfloat16()
    assert_same(snapshot(plain_trainer(model, tmp_path).model), before)


@needs("0.12", "autocast_adapter_dtype", peft)
def test_the_trainer_honours_autocast_adapter_dtype(base, tmp_path):
    model = peft.get_peft_model(base.bfloat16(), prompt_config(), autocast_adapter_dtype=False)
    plain_trainer(model, tmp_path, max_steps=1).train()
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}


@needs("4.57", "bitsandbytes on a CPU")
@pytest.mark.parametrize(
    ("prepared", "make_config"), [(False, prompt_config), (True, prompt_config), (False, v2_config)]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("quantization", QUANTIZATIONS)
def test_quantized_sft(base_folder, tmp_path, quantization, dtype, prepared, make_config):
    config = transformers.BitsAndBytesConfig(**QUANTIZATIONS[quantization], bnb_4bit_compute_dtype=dtype)
    base = AutoModelForCausalLM.from_pretrained(base_folder, quantization_config=config, dtype=dtype, device_map="cpu")
    model = pretend_trained(
        peft.get_peft_model(peft.prepare_model_for_kbit_training(base) if prepared else base, make_config())
    )
    before = snapshot(model)
    trainer = sft_trainer(model, tmp_path, bf16=dtype == torch.bfloat16, learning_rate=2e-4, max_steps=2)
    assert_same(snapshot(model), before)
    assert_adapter_learns(trainer)


UNPAIRED = {"prompt": PAIRS["prompt"], "completion": ["w5 w6", "w7 w8"] * 4, "label": [True, False] * 4}
ROLLOUTS = {"num_generations": 2, "max_completion_length": 6, "beta": 0.1}


@current_trl
@pytest.mark.parametrize("config_class", [LlamaAdapterConfig, LlamaAdapterV2Config])
@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize(
    ("method", "columns", "options"), [("DPO", PAIRS, {}), ("KTO", UNPAIRED, {}), ("GRPO", {"prompt": TEXTS}, ROLLOUTS)]
)
def test_preference_and_rl_trainers(base_folder, tmp_path, method, columns, options, is_trained, config_class):
    base, config = AutoModelForCausalLM.from_pretrained(base_folder), config_class(task_type="CAUSAL_LM")
    model, config = (trained_adapter(base, config), None) if is_trained else (base, config)
    trainer = trl_trainer(method, model, columns, tmp_path, config, **options)
    start = saved_prompts(trainer.model)
    with first_layer_inputs(trainer.model) as seen:
        assert_adapter_learns(trainer)

    table = base.get_input_embeddings().weight
    if method == "GRPO" and since("5.0"):  # earlier, the recording hook itself runs inside the checkpoint
        assert all((inputs[..., None, :] == table).all(-1).any(-1).all() for inputs, grad in seen if not grad)
    control = trained_adapter(AutoModelForCausalLM.from_pretrained(base_folder), lora_config())
    has_own_reference = (
        is_trained and "ref" in trl_trainer(method, control, columns, tmp_path, **options).model.peft_config
    )
    assert ("ref" in trainer.model.peft_config) == has_own_reference
    if has_own_reference:
        assert all(map(torch.equal, saved_prompts(trainer.model, "ref")[2], start[2]))
    if method == "DPO" and (has_own_reference or not is_trained):
        assert trainer.state.log_history[0]["loss"] == pytest.approx(math.log(2), abs=1e-3)


@current_trl
@pytest.mark.parametrize("make_config", [prompt_config, v2_config])
@pytest.mark.parametrize("is_trained", [False, True])
def test_reward_trainer(base_folder, tmp_path, is_trained, make_config):
    def load():
        return AutoModelForSequenceClassification.from_pretrained(base_folder, num_labels=1)

    config = make_config(task_type="SEQ_CLS")
    model, config = (trained_adapter(load(), config), None) if is_trained else (load(), config)
    trainer = trl_trainer("Reward", model, PAIRS, tmp_path, config)
    head = next(parameter for name, parameter in trainable(trainer.model).items() if "score" in name)
    before = head.detach().clone()
    assert_adapter_learns(trainer)
    trainer.save_model()
    assert not torch.equal(head, before)
    assert_near(logits(peft.PeftModel.from_pretrained(load(), str(tmp_path))), logits(trainer.model.eval()))


@current_trl
def test_chat_template_path_with_added_tokens(base_folder, tmp_path):
    source = word_tokenizer()
    source.add_tokens(["<turn>"])
    source.add_special_tokens({"eos_token": "<end>"})
    source.chat_template = "{% for message in messages %}<turn> {{ message.content }} <end> {% endfor %}"
    source.save_pretrained(tmp_path / "template")
    chats = [[{"role": "user", "content": text}, {"role": "assistant", "content": "w5"}] for text in TEXTS]
    base, options = (
        AutoModelForCausalLM.from_pretrained(base_folder),
        {"chat_template_path": str(tmp_path / "template")},
    )
    trainer = trl_trainer("SFT", base, {"messages": chats}, tmp_path / "out", prompt_config(), **options)
    before = snapshot(trainer.model)
    assert_adapter_learns(trainer)
    for part in ("trainable_tokens_delta", "lm_head"):
        assert any(
            part in name and not torch.equal(value, before[name]) for name, value in trainable(trainer.model).items()
        )
    trainer.save_model()

    ids = torch.tensor([trainer.processing_class("<turn> w5 <end>").input_ids])
    reloaded = peft.AutoPeftModelForCausalLM.from_pretrained(str(tmp_path / "out"))
    assert_near(logits(reloaded, ids), logits(trainer.model.eval(), ids))
