"""patch(), unpatch() and status(), and what happens when a seam is missing or bypassed."""

import copy
import inspect
import sys

import peft
import pytest
import torch
import transformers
from tiny import (
    IDS,
    generate,
    gradients,
    logits,
    lora_config,
    needs,
    new_adapter,
    prompt_config,
    save,
    since,
    tiny_model,
    trained_adapter,
)
from training import assert_same, python
from transformers.models.llama import modeling_llama

from trl_gqa_adapter import SeamError, patch, status, unpatch
from trl_gqa_adapter.compat import tuner_registry
from trl_gqa_adapter.patches.edits import WrapFunction

SEAM = "ALL_ATTENTION_FUNCTIONS" if since("4.48") else "apply_rotary_pos_emb"


def library_state():
    classes = [transformers.Trainer, transformers.GenerationMixin, transformers.integrations.PeftAdapterMixin]
    classes += [peft.PeftModel, peft.AdaptionPromptConfig, peft.config.PeftConfigMixin]
    modules = [module for name, module in sys.modules.items() if name.startswith("peft")]
    namespaces = [*map(vars, [*classes, *modules, modeling_llama]), tuner_registry()]
    return [{name: id(value) for name, value in namespace.items()} for namespace in namespaces]


def test_patching_is_idempotent_and_unpatch_restores_everything():
    unpatch()
    stock = library_state()
    assert {entry.state for entry in status()} == {"off"}
    patch()
    patched = library_state()
    assert patched != stock
    assert all(entry.reason for entry in status())
    waiting = {entry.name for entry in status() if entry.state != "applied"}
    assert waiting <= {
        "peft.helpers",
        "torch.fsdp1",
        "trl.gqa_adapter",
    }  # for modules that some releases lack, or load late
    patch()
    assert library_state() == patched
    unpatch()
    unpatch()
    assert library_state() == stock


@pytest.mark.parametrize(
    ("library", "owner", "name"), [(transformers, modeling_llama, SEAM), (peft, peft.PeftModel, "disable_adapter")]
)
def test_a_missing_seam_is_named_and_nothing_is_patched(monkeypatch, library, owner, name):
    unpatch()
    with monkeypatch.context() as removal:
        removal.delattr(owner, name)
        before = library_state()
        with pytest.raises(SeamError, match=f"{library.__name__} {library.__version__} has no .*{name}.*Upgrade"):
            patch()
        assert library_state() == before
        assert {entry.state for entry in status()} == {"off"}


ADAPT_A_GQA_MODEL = """
config = transformers.MistralConfig(vocab_size=8, hidden_size=32, intermediate_size=8, num_hidden_layers=1)
config.num_attention_heads, config.num_key_value_heads, config.head_dim = 4, 2, 8
adapter = AdaptionPromptConfig(adapter_len=2, adapter_layers=1, modules_to_save=["norm"])
model = get_peft_model(transformers.MistralForCausalLM(config), adapter)
model(input_ids=torch.tensor([[1, 2]]))
assert "base_model.model.model.layers.0.self_attn.adaption_gate" in get_peft_model_state_dict(model)
"""
LIBRARIES = (
    "import torch, transformers\nfrom peft import AdaptionPromptConfig, get_peft_model, get_peft_model_state_dict\n"
)


def test_auto_before_the_libraries_is_silent_and_leaves_torch_alone():
    first = "import sys, trl_gqa_adapter.auto\nassert 'torch' not in sys.modules\n"
    first += "assert {entry.state for entry in trl_gqa_adapter.status()} == {'waiting'}\n"
    result = python("-c", first)
    assert result.stdout == result.stderr == ""
    python("-c", first + "from trl_gqa_adapter import NEFTuneCallback\n" + LIBRARIES + ADAPT_A_GQA_MODEL)


def test_auto_after_the_libraries():
    nothing_yet = "import trl_gqa_adapter\nassert {entry.state for entry in trl_gqa_adapter.status()} == {'off'}\n"
    python("-c", LIBRARIES + nothing_yet + "import trl_gqa_adapter.auto\n" + ADAPT_A_GQA_MODEL)


@pytest.mark.parametrize("backend", ["eager", "sdpa"])
@pytest.mark.parametrize("with_lora", [False, True])
def test_other_models_are_bit_identical(backend, with_lora, tmp_path):
    def results():
        model = tiny_model(backend=backend)
        if with_lora:
            folder = save(trained_adapter(model, lora_config()), tmp_path)
            model = peft.PeftModel.from_pretrained(model, folder, is_trainable=True)
        return {"logits": logits(model), "generated": generate(model), **gradients(model)}

    patched = results()
    unpatch()
    assert_same(patched, results())


@needs("0.16", "GPT-2 adaption prompts", peft)
def test_gpt2_stays_stock(tmp_path):
    def results():
        base = tiny_model("gpt2")
        model = new_adapter(base)
        for name, parameter in model.named_parameters():
            if name.endswith("adaption_gate"):
                parameter.data.fill_(0.5)
        reloaded = peft.PeftModel.from_pretrained(base, save(model, tmp_path))
        return {"logits": logits(model), "reloaded": logits(reloaded), **gradients(model)}

    patched = results()
    unpatch()
    assert_same(patched, results())


def test_after_unpatch_an_adapted_model_raises_until_patched_again(base, tmp_path):
    model = trained_adapter(base)
    expected, folder = logits(model), save(model, tmp_path / "before")
    unpatch()
    for action in (lambda: logits(model), lambda: save(model, tmp_path), lambda: model.load_adapter(folder, "default")):
        with pytest.raises(SeamError, match=r"patches are off.*patch\(\)"):
            action()
    patch()
    assert torch.equal(logits(model), expected)


def top_attention(model):
    return model.get_base_model().model.layers[-1].self_attn


def test_a_replaced_forward_raises(base):
    model = trained_adapter(base)
    extras = (None,) if since("4.48") else (None, None)
    top_attention(model).forward = lambda hidden_states, **kwargs: (hidden_states, *extras)
    with pytest.raises(SeamError, match=f"transformers {transformers.__version__} .* 0 times"):
        logits(model)


def test_two_attention_steps_in_one_call_raise(base):
    model = trained_adapter(base)
    forward = top_attention(model).forward
    top_attention(model).forward = lambda **kwargs: [forward(**kwargs), forward(**kwargs)][0]
    with pytest.raises(SeamError, match="2 times"):
        model(input_ids=IDS, use_cache=False)


def test_calling_forward_directly_raises(base):
    model = trained_adapter(base)

    class WithoutHooks(type(top_attention(model))):
        def __call__(self, *args, **kwargs):
            return self.forward(*args, **kwargs)

    top_attention(model).__class__ = WithoutHooks
    with pytest.raises(SeamError, match="without its hooks"):
        logits(model)


@needs("4.48", "the attention dispatch")
def test_patching_again_mends_a_seam_that_another_library_overwrote(base):
    model = trained_adapter(base)
    expected = logits(model)
    unpatch()
    stock = getattr(modeling_llama, SEAM)
    patch()
    setattr(modeling_llama, SEAM, stock)
    model.config._attn_implementation = "sdpa"
    with pytest.raises(SeamError, match="Another library"):
        logits(model)
    unpatch()
    patch()
    assert torch.equal(logits(model), expected)


@pytest.mark.parametrize("calls_ours", [False, True])
def test_a_rotation_that_another_library_put_in_later(base, monkeypatch, calls_ours):
    """As Liger does when the Trainer starts."""
    model, current, calls = trained_adapter(base), modeling_llama.apply_rotary_pos_emb, []
    expected, rotate = logits(model), current if calls_ours else getattr(current, "__wrapped__", current)
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda *args: calls.append(1) or rotate(*args))
    assert torch.equal(logits(model), expected) and calls
    unpatch()


def test_the_extended_config_is_still_a_dataclass():
    config = prompt_config(modules_to_save=["lm_head"])
    assert config.to_dict()["modules_to_save"] == ["lm_head"]
    assert copy.deepcopy(config) == config != prompt_config()


def test_a_wrapped_generator_stays_one():
    """From 3.13, Python warns when a function gets code of another kind."""

    def numbers():
        yield 1

    edit = WrapFunction(numbers, lambda: lambda call: (each + 1 for each in call()))
    edit.apply()
    assert inspect.isgeneratorfunction(numbers) and list(numbers()) == [2]
