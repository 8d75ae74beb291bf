"""Seeded random sequences of adapter operations, against a simple model of what should run and train."""

import copy
import random

import peft
import pytest
import torch
from tiny import (
    IDS,
    assert_near,
    logits,
    lora_config,
    model_state,
    prompt_config,
    save,
    since,
    tiny_model,
    trainable,
    trained_adapter,
    v2_config,
)

from trl_gqa_adapter import LlamaAdapterConfig

STEPS = 25


class Session:
    """Knows each adapter by the logits that it should give."""

    def __init__(self, seed, folder):
        self.draw, self.folder, self.count = random.Random(seed), folder, 0
        self.expected, self.active, self.saved = {}, None, []

    def run(self):
        actions = [self.add, self.load, self.switch, self.disable, self.train, self.train, self.save, self.delete]
        for _ in range(STEPS):
            self.draw.choice([*actions, self.duplicate])()
            assert self.active_adapters() == [self.active] and list(self.model.peft_config) == list(self.expected)
            assert_near(logits(self.model.eval()), self.expected[self.active])

    def new_name(self):
        self.count += 1
        return f"n{self.count}x"  # older PEFT matches names as substrings

    def prompt(self, may_have_extras=True):
        extras = self.draw.choice([None, ["lm_head"], ["model.norm"]]) if may_have_extras else None
        options = {"adapter_layers": self.draw.randint(1, 3), "modules_to_save": extras, "task_type": "CAUSAL_LM"}
        if since("0.7", peft) and self.draw.random() < 0.3:
            return v2_config(**{**options, "adapter_layers": self.draw.randint(0, 2)})
        return self.draw.choice([prompt_config, LlamaAdapterConfig])(**options)

    def switch(self):
        self.active = self.draw.choice(list(self.expected))
        self.model.set_adapter(self.active)

    def train(self):
        self.model.set_adapter(self.active)
        assert trainable(self.model) and all(self.active in name.split(".") for name in trainable(self.model))
        optimizer = torch.optim.Adam(trainable(self.model).values(), lr=0.02)
        self.model.train()(input_ids=IDS, labels=IDS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        before, self.expected[self.active] = self.expected[self.active], logits(self.model.eval())
        assert not torch.equal(before, self.expected[self.active])

    def keep(self, folder, name):
        self.saved.append((folder, self.expected[name]))
        assert_near(logits(peft.PeftModel.from_pretrained(copy.deepcopy(self.base), folder)), self.expected[name])

    def delete(self):
        if len(self.expected) > 1 and hasattr(self.model, "delete_adapter"):
            self.model.delete_adapter(name := self.draw.choice(list(self.expected)))
            del self.expected[name]
            self.active = self.active if self.active in self.expected else next(iter(self.expected))
            assert not any(name in key.split(".") for key in self.own_keys())

    def duplicate(self):
        self.model = copy.deepcopy(self.model)


class InPeftModel(Session):
    """Prompts in a PeftModel, over a LoRA with a head of its own that shares the first prompt's name."""

    def __init__(self, seed, folder):
        super().__init__(seed, folder)
        lora = trained_adapter(tiny_model(), lora_config(modules_to_save=["lm_head"]))
        self.base = lora.get_base_model()
        self.model = peft.get_peft_model(copy.deepcopy(self.base), self.prompt())
        self.expected["default"], self.active = logits(self.base), "default"

    def active_adapters(self):
        assert self.model.active_adapter == self.active
        return self.model.active_adapters

    def own_keys(self):
        return [key for key in self.model.state_dict() if "lora_" not in key]

    def added(self, name, expected):
        self.expected[name] = expected
        if type(self.model.peft_config[name]) is peft.AdaptionPromptConfig and not since("0.21", peft):
            self.active = name

    def add(self):
        self.model.add_adapter(name := self.new_name(), self.prompt())
        self.added(name, logits(self.base))

    def load(self):
        if self.saved:
            folder, expected = self.draw.choice(self.saved)
            self.model.load_adapter(folder, name := self.new_name(), is_trainable=True)
            self.added(name, expected)

    def disable(self):
        with self.model.disable_adapter():
            assert_near(logits(self.model), logits(self.base))

    def save(self):
        folder = save(self.model, self.folder / self.new_name())
        name = self.draw.choice(list(self.expected))
        self.keep(folder if name == "default" else f"{folder}/{name}", name)


class OnPlainModel(Session):
    """Prompts and LoRAs that take turns on a transformers model."""

    def __init__(self, seed, folder):
        super().__init__(seed, folder)
        self.base = tiny_model()
        self.model = copy.deepcopy(self.base)
        self.add()

    def active_adapters(self):
        return self.model.active_adapters()

    def own_keys(self):
        return list(self.model.state_dict())

    def add(self):
        has_extras = since("0.16", peft)
        lora = lora_config(modules_to_save=self.draw.choice([None, ["lm_head"]]) if has_extras else None)
        # Without a prompt in it, the model is stock transformers' to manage.
        config = self.draw.choice([lora, self.prompt(has_extras)]) if self.expected else self.prompt(has_extras)
        self.model.add_adapter(config, name := self.new_name())
        self.expected[name], self.active = logits(self.base), name

    def load(self):
        if self.saved:
            folder, expected = self.draw.choice(self.saved)
            self.model.load_adapter(folder, name := self.new_name())
            self.expected[name], self.active = expected, name

    def disable(self):
        self.model.disable_adapters()
        assert_near(logits(self.model), logits(self.base))
        self.model.enable_adapters()

    def save(self):
        self.keep(save(self.model, self.folder / self.new_name()), self.active)

    def delete(self):
        if sum(isinstance(config, peft.AdaptionPromptConfig) for config in self.model.peft_config.values()) > 1:
            super().delete()


@pytest.mark.parametrize("seed", range(12))
def test_in_a_peft_model(seed, tmp_path):
    session = InPeftModel(seed, tmp_path)
    session.run()
    assert model_state(session.model.unload()) == model_state(session.base)


@pytest.mark.parametrize("seed", range(12))
def test_on_a_plain_model(seed, tmp_path):
    OnPlainModel(seed, tmp_path).run()


@pytest.mark.skipif(not since("4.51"), reason="this transformers cannot delete an adapter")
def test_deleting_the_last_prompt_leaves_no_trace(base):
    base.add_adapter(lora_config(init_lora_weights=False), "lora")
    before = model_state(base)
    base.add_adapter(prompt_config(), "prompt")
    base.delete_adapter("prompt")
    assert model_state(base) == before and base.active_adapters() == ["lora"]
