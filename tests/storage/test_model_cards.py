"""A saved adapter's card names the method and this package, and its quick start runs."""

import re

import peft
import pytest
from huggingface_hub import ModelCard
from tiny import assert_near, logits, lora_config, prompt_config, save, trained_adapter, v2_config
from training import sft_trainer
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification


def quick_start(folder):
    """The model that the card's code builds."""
    card = ModelCard.load(folder / "README.md")
    (code,) = re.findall(r"```python\n(.*?)```", card.text, re.DOTALL)
    assert "LLaMA-Adapter" in card.text and "trl_gqa_adapter" in card.data.tags
    assert code.startswith("import trl_gqa_adapter.auto\n")
    exec(code, namespace := {})
    return namespace["model"]


@pytest.fixture
def base(base_folder):
    return AutoModelForCausalLM.from_pretrained(base_folder)


@pytest.mark.parametrize("make_config", [prompt_config, v2_config])
def test_pefts_card(base, make_config, tmp_path):
    model, folder = trained_adapter(base, make_config()), tmp_path / "it's {odd} \\1"
    for _ in range(2):
        save(model, folder)
    assert_near(logits(quick_start(folder)), logits(model))


def test_a_classifiers_card(base_folder, tmp_path):
    base = AutoModelForSequenceClassification.from_pretrained(base_folder, num_labels=3)
    save(model := trained_adapter(base, task_type="SEQ_CLS"), tmp_path)
    assert_near(logits(quick_start(tmp_path)), logits(model))


def test_a_stacks_card(base, tmp_path):
    lower = peft.PeftModel.from_pretrained(base, save(trained_adapter(base), tmp_path / "lower"))
    save(model := trained_adapter(lower, lora_config()), tmp_path / "upper")
    assert_near(logits(quick_start(tmp_path / "upper")), logits(model))


def test_the_trainers_card(base, tmp_path):
    trainer = sft_trainer(base, tmp_path, v2_config(), max_steps=1)
    tokenizer = getattr(trainer, "processing_class", None) or trainer.tokenizer
    tokenizer.chat_template = "{{ messages[0].content }}"
    trainer.train()
    trainer.save_model()
    trainer.create_model_card()
    assert_near(logits(quick_start(tmp_path)), logits(trainer.model.eval()))


def test_a_loras_card_and_a_users_own_section_are_left_alone(base, tmp_path):
    save(trained_adapter(base, lora_config()), tmp_path / "lora")
    assert "trl_gqa_adapter" not in (tmp_path / "lora/README.md").read_text()
    (tmp_path / "README.md").write_text("# Mine\n\n## Quick start\n\nAsk me.\n")
    save(trained_adapter(base), tmp_path)
    assert "## Quick start\n\nAsk me.\n" in (tmp_path / "README.md").read_text()
