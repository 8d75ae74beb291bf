"""The recipe in docs/development.md: this one file adds a kind of part, a bias beside V2's scale on `v_proj`."""

import copy
from dataclasses import dataclass

import peft
import pytest
import torch
from tiny import IDS, assert_far, assert_near, logits, needs, save, tiny_model, trained_adapter, v2_config
from training import plain_trainer, word_tokenizer
from transformers import AutoModelForCausalLM

from trl_gqa_adapter import AdapterError, LlamaAdapterV2Config, SeamError, export
from trl_gqa_adapter.parts.layer import OutputHook
from trl_gqa_adapter.parts.part import Part, PartPlan

pytestmark = needs("4.57", "export")
BIAS = "adaption_bias"


class Bias(Part):
    linear_in = (BIAS,)


def add_bias(part, output):
    return output + part()[0].to(output)


@dataclass
class BiasPlan(PartPlan):
    step: float

    def shapes(self):
        return {BIAS: (self.host.out_features,)}

    def build(self, will_be_overwritten):
        return Bias(self.zeros(), {BIAS: self.step})

    def attach(self, handles):
        handles.append(self.host.register_forward_hook(OutputHook(self.slot, add_bias)))

    def prepare_fold(self, part):
        if self.host.bias is None:
            raise AdapterError(f"{self.path} has no bias to fold into.")
        return lambda: self.host.bias.data.add_(part()[0].detach())


@dataclass
class WithBiasConfig(LlamaAdapterV2Config):
    saved_as = "with_bias"
    step_fields = (*LlamaAdapterV2Config.step_fields, "bias_step")
    bias_step: float = 16.0

    def plan_parts(self, decoder):
        attentions = decoder.attentions.items()
        biases = [
            BiasPlan(decoder, index, each.v_proj, "self_attn.v_proj", self.bias_step) for index, each in attentions
        ]
        return [*biases, *super().plan_parts(decoder)]

    def step_sizes(self, decoder, index):
        return {**super().step_sizes(decoder, index), BIAS: self.bias_step}


@pytest.fixture
def base(tmp_path):
    word_tokenizer().save_pretrained(save(tiny_model("qwen2"), tmp_path / "base"))
    return AutoModelForCausalLM.from_pretrained(tmp_path / "base")


def test_it_trains_resumes_saves_loads_and_exports(base, tmp_path):
    model, resumed = (peft.get_peft_model(copy.deepcopy(base), WithBiasConfig("CAUSAL_LM")) for _ in range(2))
    plain_trainer(model, tmp_path / "run", save_strategy="steps", save_steps=2, learning_rate=3e-3).train()
    plain_trainer(resumed, tmp_path / "again", learning_rate=3e-3).train(str(tmp_path / "run/checkpoint-2"))
    expected, folder = logits(model.eval()), save(model, tmp_path / "adapter")
    assert torch.equal(logits(resumed.eval()), expected)

    tensors = peft.load_peft_weights(folder)
    of_one_host = [value for key, value in tensors.items() if ".0.self_attn.v_proj." in key]
    assert len(of_one_host) == 4 and all(map(torch.any, of_one_host))
    loaded = peft.PeftModel.from_pretrained(base, folder)
    assert torch.equal(logits(loaded), expected) and type(loaded.peft_config["default"]) is WithBiasConfig
    peft.set_peft_model_state_dict(loaded, {key: value * (BIAS not in key) for key, value in tensors.items()})
    assert_far(logits(loaded), expected)

    for name, source in (("live", model), ("saved", folder)):
        export(source, tmp_path / name)
        assert_near(logits(AutoModelForCausalLM.from_pretrained(tmp_path / name)), expected)


def test_it_merges_in_the_order_in_which_it_runs_and_unloads(base):
    model = trained_adapter(base, WithBiasConfig(adapter_layers=0))
    model.add_adapter("later", v2_config(adapter_layers=0))
    for name, parameter in model.named_parameters():
        parameter.data += 0.05 * (".later.adaption_scale" in name)
    model.base_model.set_adapter(["default", "later"])
    expected = logits(model)
    assert repr(copy.deepcopy(model).unload()) == repr(base)
    assert_near(logits(model.merge_and_unload()), expected)


def test_what_it_cannot_do_is_refused(base, tmp_path):
    model = trained_adapter(base, WithBiasConfig("CAUSAL_LM"))
    with pytest.raises(AdapterError, match="adapter_names cannot choose"):
        model(input_ids=IDS, adapter_names=["default", "__base__"])
    with pytest.raises(AdapterError, match="no bias to fold into"):
        export(trained_adapter(tiny_model(), WithBiasConfig()), tmp_path / "out", tokenizer=word_tokenizer())
    model.get_base_model().model.layers[0].self_attn.v_proj._forward_hooks.popitem()
    with pytest.raises(SeamError, match="v_proj of layer 0"):
        logits(model)
