"""How LlamaAdapterConfig shapes a new prompt: strong keys and faint values, wherever the base allows it."""

import copy

import peft
import pytest
import torch
import transformers
from tiny import IDS, assert_near, logits, needs, new_adapter, save, saved_prompts, tiny_model, trainable
from training import QUANTIZATIONS

from trl_gqa_adapter import AdapterError, LlamaAdapterConfig

TOP_LAYER = 2
CONFIG = LlamaAdapterConfig(adapter_len=64, adapter_layers=1, task_type="CAUSAL_LM")


def new_prompt(base):
    torch.manual_seed(0)
    return saved_prompts(peft.get_peft_model(base, CONFIG))[TOP_LAYER][0]


def plain_draw():
    torch.manual_seed(0)
    return torch.randn(1, CONFIG.adapter_len, 64) * CONFIG.prompt_std


def gain(prompt, weight):
    return ((prompt @ weight.T).norm() / (plain_draw() @ weight.T).norm()).item()


def test_keys_are_strong_and_values_faint(base):
    attention, prompt = base.model.layers[TOP_LAYER].self_attn, new_prompt(base)
    by_channel = attention.k_proj.weight.view(2, 8, 64)
    assert gain(prompt, attention.k_proj.weight) == pytest.approx(5, rel=0.05)
    assert gain(prompt, attention.v_proj.weight) == pytest.approx(0.25, rel=0.05)
    assert gain(prompt, by_channel[:, [0, 1, 4, 5]].flatten(0, 1)) == pytest.approx(0.25, rel=0.05)  # fast channels


def test_shaping_leaves_the_base_alone(base):
    before = copy.deepcopy(base.state_dict())
    new_prompt(base)
    assert all(torch.equal(base.state_dict()[key], tensor) for key, tensor in before.items())


def test_autocast_does_not_change_the_prompt(base):
    with torch.autocast("cpu", torch.bfloat16):
        prompt = new_prompt(copy.deepcopy(base))
    assert torch.equal(prompt, new_prompt(base))


def test_a_16_bit_base_gets_nearly_the_same_prompt(base):
    assert_near(new_prompt(copy.deepcopy(base).bfloat16()), new_prompt(base), 0.02)


@needs("4.57", "bitsandbytes on a CPU")
@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("quantization", QUANTIZATIONS)
def test_a_quantized_base_gets_nearly_the_same_prompt(base, base_folder, quantization, has_run):
    config = transformers.BitsAndBytesConfig(**QUANTIZATIONS[quantization])
    options = {"quantization_config": config, "dtype": torch.float32, "device_map": "cpu"}
    quantized = transformers.AutoModelForCausalLM.from_pretrained(base_folder, **options)
    if has_run:
        logits(quantized.train())
    assert_near(new_prompt(quantized), new_prompt(base), 0.3)


def test_without_grouped_queries_the_draw_is_kept():
    assert torch.equal(new_prompt(tiny_model(num_key_value_heads=8)), plain_draw())


@needs("4.51", "phi3")
def test_with_fused_projections_the_draw_is_kept():
    assert torch.equal(new_prompt(tiny_model("phi3")), plain_draw())


@pytest.mark.parametrize("keys", ["zero", "nan", "tied"])
def test_where_no_direction_reaches_the_keys_alone_the_draw_is_kept(base, keys):
    attention = base.model.layers[TOP_LAYER].self_attn
    attention.k_proj.weight.data = attention.v_proj.weight.data * {"zero": 0, "nan": torch.nan, "tied": 1}[keys]
    assert torch.equal(new_prompt(base), plain_draw())


def test_the_gate_starts_with_a_gradient(base):
    """Rounding errors in the values would give it one too, but a far smaller one."""
    sizes = []
    for config in (CONFIG, peft.AdaptionPromptConfig(adapter_len=64, adapter_layers=1, task_type="CAUSAL_LM")):
        model = new_adapter(base, config)
        model(input_ids=IDS, labels=IDS).loss.backward()
        sizes += [parameter.grad.abs().item() for name, parameter in trainable(model).items() if "gate" in name]
    assert sizes[0] > sizes[1] / 100 > 0


def test_loading_does_no_shaping_and_does_not_turn_it_off(base, tmp_path):
    expected, folder = new_prompt(copy.deepcopy(base)), save(new_adapter(base, CONFIG), tmp_path)

    def solves(action):
        with torch.autograd.profiler.profile() as profile:
            action()
        return any("lu_solve" in event.name for event in profile.function_events)

    assert solves(lambda: new_adapter(base, CONFIG))
    assert not solves(lambda: peft.PeftModel.from_pretrained(copy.deepcopy(base), folder).load_adapter(folder, "b"))
    with pytest.raises(AdapterError, match="adapter_name"):
        peft.PeftModel.from_pretrained(copy.deepcopy(base), folder, adapter_name="a.b")
    assert torch.equal(new_prompt(base), expected)
