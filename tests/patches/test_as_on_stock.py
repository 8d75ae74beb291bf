"""What works on the stock libraries does the same with the patches on."""

import contextlib
import functools
import inspect
import os
import sys

import peft
import pytest
import torch
import transformers
from peft.tuners.adaption_prompt.config import TRANSFORMERS_MODEL_CONFIG
from tiny import (
    assert_near,
    logits,
    lora_config,
    needs,
    new_adapter,
    prompt_config,
    save,
    tiny_model,
    trainable,
    trained_adapter,
)
from training import plain_trainer, python, word_tokenizer

from trl_gqa_adapter import LlamaAdapterConfig, patch, unpatch


def ungrouped(model_type="llama"):
    """A shape that every stock release can run."""
    return tiny_model(model_type, num_key_value_heads=8, use_cache=False)


def assert_as_on_stock(observe):
    unpatch()
    expected = observe()
    patch()
    assert observe() == expected


def trainable_count(model):
    return sum(parameter.numel() for parameter in trainable(model).values())


@pytest.fixture
def folder(tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(save(ungrouped(), tmp_path / "base"))
    word_tokenizer().save_pretrained(tmp_path / "adapter")
    return save(trained_adapter(base), tmp_path / "adapter")


def test_which_adapter_runs_after_adding_and_loading(folder):
    def observe():
        model, counts = new_adapter(ungrouped()), []
        model.add_adapter("added", prompt_config(adapter_len=7))
        counts.append(trainable_count(model))
        model.load_adapter(folder, "loaded")
        counts += [trainable_count(model), torch.equal(logits(model), logits(ungrouped()))]
        for name in ("added", "loaded", "default"):
            model.set_adapter(name)
            counts.append(trainable_count(model))
        return counts

    assert_as_on_stock(observe)


def test_active_adapter_and_the_files_tell_the_truth(base, tmp_path):
    model = trained_adapter(base)
    first = logits(model)
    model.add_adapter("second", prompt_config())
    assert model.active_adapters == [model.active_adapter]
    assert torch.equal(logits(model), first if model.active_adapter == "default" else logits(base))
    assert torch.equal(logits(peft.PeftModel.from_pretrained(base, save(model, tmp_path))), first)


def test_what_trains_after_loading(folder):
    def observe():
        models = (
            peft.PeftModel.from_pretrained(ungrouped(), folder),
            peft.AutoPeftModelForCausalLM.from_pretrained(folder),
        )
        return list(map(trainable_count, [*models, new_adapter(ungrouped(), peft.PeftConfig.from_pretrained(folder))]))

    assert_as_on_stock(observe)
    assert not trainable(peft.PeftModel.from_pretrained(ungrouped(), folder, is_trainable=False))
    assert not trainable(peft.AutoPeftModelForCausalLM.from_pretrained(folder, is_trainable=False))


def test_a_frozen_gate_stays_frozen_after_switching_away_and_back():
    def observe():
        model = new_adapter(ungrouped())
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name.endswith("adaption_prompt"))
        model.add_adapter("other", prompt_config())
        for name in ("other", "default"):
            model.set_adapter(name)
        return trainable_count(model)

    assert_as_on_stock(observe)


def test_a_script_reads_the_gate_off_the_attention_module():
    def observe():
        torch.manual_seed(0)
        model = new_adapter(ungrouped())
        layers = model.get_base_model().model.layers
        layers[2].self_attn.adaption_gate.data.fill_(0.5)
        saved = [tensor.tolist() for key, tensor in sorted(peft.get_peft_model_state_dict(model).items())]
        return [hasattr(layer.self_attn, "adaption_prompt") for layer in layers], saved

    assert_as_on_stock(observe)
    scaled = new_adapter(ungrouped(), LlamaAdapterConfig())
    assert not hasattr(scaled.get_base_model().model.layers[2].self_attn, "adaption_gate")


def test_our_own_config_behaves_as_lora_does(base, tmp_path):
    model = new_adapter(base, LlamaAdapterConfig())
    model.add_adapter("second", LlamaAdapterConfig())
    assert model.active_adapter == "default" and all(".default." in name for name in trainable(model))
    assert not trainable(peft.PeftModel.from_pretrained(base, save(model, tmp_path)))


def test_trls_reference_never_becomes_the_active_adapter(base):
    model = trained_adapter(base)
    model.add_adapter("ref", model.peft_config["default"])
    assert model.active_adapter == "default"


@pytest.mark.parametrize("model_type", ["qwen2", "mixtral"])
@needs("4.37", "these types")
def test_a_type_that_a_script_adds_to_pefts_table(model_type, monkeypatch, tmp_path):
    monkeypatch.setitem(TRANSFORMERS_MODEL_CONFIG, model_type, TRANSFORMERS_MODEL_CONFIG["llama"])
    model = new_adapter(ungrouped(model_type))
    plain_trainer(model, tmp_path).train()
    assert_near(logits(peft.PeftModel.from_pretrained(ungrouped(model_type), save(model, tmp_path))), logits(model))
    assert not torch.equal(logits(model), logits(ungrouped(model_type)))


def test_a_function_that_was_copied_before_patching(base):
    unpatch()
    copied, signature = (
        functools.partial(peft.get_peft_model_state_dict),
        inspect.signature(peft.get_peft_model_state_dict),
    )
    patch()
    assert "base_model.model.model.layers.2.self_attn.adaption_gate" in copied(trained_adapter(base))
    assert inspect.signature(peft.get_peft_model_state_dict) == signature


WRAPPED = [
    (peft.PeftModel, ["__init__", "from_pretrained", "load_adapter", "add_adapter", "save_pretrained", "set_adapter"]),
    (peft.config.PeftConfigMixin, ["from_pretrained", "save_pretrained"]),
    (transformers.integrations.PeftAdapterMixin, ["load_adapter", "add_adapter", "set_adapter"]),
    (transformers.Trainer, ["train", "_load_from_checkpoint"]),
    (peft.peft_model, ["get_peft_model_state_dict", "set_peft_model_state_dict", "load_peft_weights"]),
    (peft.utils.save_and_load, ["get_peft_model_state_dict", "set_peft_model_state_dict"]),
]


@contextlib.contextmanager
def another_librarys_wrappers(with_patches):
    """They hide every signature, and log the shape of each call."""
    calls = []

    def wrap(function, name):
        def wrapper(*args, **kwargs):
            calls.append((name, [type(value).__name__ for value in args], list(kwargs)))
            return function(*args, **kwargs)

        return wrapper

    unpatch()
    with pytest.MonkeyPatch.context() as edits:
        for owner, name in ((owner, name) for owner, names in WRAPPED for name in names):
            found = vars(owner)[name]
            is_class_method = isinstance(found, classmethod)
            edits.setattr(
                owner, name, classmethod(wrap(found.__func__, name)) if is_class_method else wrap(found, name)
            )
        if with_patches:
            patch()
        try:
            yield calls
        finally:
            unpatch()


def life_cycle(config, folder):
    model = trained_adapter(tiny_model(), config)
    plain_trainer(model, folder, max_steps=2, save_strategy="steps", save_steps=1).train()
    plain_trainer(model, folder, max_steps=2).train(str(folder / "checkpoint-1"))
    saved = save(model.eval(), folder)
    loaded, plain = peft.PeftModel.from_pretrained(tiny_model(), saved), tiny_model()
    loaded.load_adapter(saved, adapter_name="second")
    plain.load_adapter(saved)
    assert_near(logits(loaded), logits(model))
    assert_near(logits(plain), logits(model))


OPENED = []
sys.addaudithook(lambda event, args: OPENED.append(args[0]) if event == "open" and OPENED else None)


def test_lora_reaches_other_wrappers_untouched_and_only_its_config_is_read_again(tmp_path):
    def observe(with_patches):
        folder = tmp_path / str(with_patches)
        with another_librarys_wrappers(with_patches) as calls:
            OPENED[:] = ["listening"]
            life_cycle(lora_config(), folder)
            files, OPENED[:] = [os.path.basename(path) for path in OPENED if str(folder) in str(path)], []
        return calls, [name for name in files if name != "adapter_config.json"]

    assert observe(True) == observe(False)


def test_a_prompt_works_under_other_wrappers(tmp_path):
    with another_librarys_wrappers(with_patches=True):
        life_cycle(LlamaAdapterConfig(task_type="CAUSAL_LM"), tmp_path)


def test_a_wrapper_around_ours_survives_unpatching_and_ours_runs_once(base, tmp_path, monkeypatch):
    ours = vars(peft.PeftModel)["add_adapter"]
    unpatch()
    with monkeypatch.context() as edits:
        edits.setattr(peft.PeftModel, "add_adapter", lambda *args, **kwargs: ours(*args, **kwargs))
        patch()
        model = trained_adapter(base)
        model.add_adapter("second", LlamaAdapterConfig())
        unpatch()
    assert list(model.peft_config) == ["default", "second"]


OFFLINE = """
import socket, sys
def refuse(*args, **kwargs):
    raise OSError("no network")
socket.socket.connect = socket.getaddrinfo = refuse
import peft, transformers, trl_gqa_adapter.auto
offline = {"local_files_only": True}
base = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
config = peft.PeftConfig.from_pretrained("org/prompt", **offline)
model = peft.PeftModel.from_pretrained(base, "org/prompt", config=config, **offline)
model.load_adapter("org/prompt", "second", **offline)
if transformers.__version__ >= "5":  # earlier, the libraries' own search for the config retries the Hub for a minute
    peft.PeftModel.from_pretrained(model.unload(), "org/prompt", **offline)
    for name in ("org/prompt", "org/lora"):
        for loader in (transformers.AutoModelForCausalLM, transformers.LlamaForCausalLM):
            assert loader.from_pretrained(name, **offline).active_adapters() == ["default"]
"""


@needs("4.37", "HF_HUB_CACHE")
def test_local_files_only_needs_no_network(base, tmp_path, monkeypatch):
    base.name_or_path = "org/base"
    models = {"base": base, "prompt": trained_adapter(base), "lora": trained_adapter(base, lora_config())}
    for commit, (name, model) in zip("abc", models.items(), strict=True):
        (tmp_path / f"models--org--{name}/refs").mkdir(parents=True)
        (tmp_path / f"models--org--{name}/refs/main").write_text(commit * 40)
        options = {} if name == "base" else {"save_embedding_layers": False}  # "auto" would ask the Hub
        save(model, tmp_path / f"models--org--{name}/snapshots" / (commit * 40), **options)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    python("-c", OFFLINE, tmp_path / "models--org--base/snapshots" / ("a" * 40))
