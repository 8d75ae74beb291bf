"""What a LoRA user does with PEFT works with an adaption prompt."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import accelerate
import peft
import pytest
import torch
import transformers
from tiny import (
    IDS,
    assert_far,
    assert_near,
    enable_checkpointing,
    generate,
    gradients,
    logits,
    needs,
    new_adapter,
    pretend_trained,
    prompt_config,
    save,
    since,
    tiny_model,
    tokens,
    trainable,
    trained_adapter,
)
from training import assert_same, python, snapshot, word_tokenizer
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from trl_gqa_adapter import AdapterError, LlamaAdapterConfig

by_folder = needs("4.51", "loading by folder")


@pytest.fixture(params=[None, ["lm_head"]], ids=["prompts", "with_head"])
def two_adapters(request, base):
    """A model on which "default" is active, and the logits of each adapter."""
    model = trained_adapter(base, modules_to_save=request.param)
    expected, trained = {"default": logits(model)}, list(trainable(model))
    model.add_adapter("self", LlamaAdapterConfig(adapter_layers=3, modules_to_save=request.param))
    pretend_trained(model, "self")
    assert torch.equal(logits(model), expected["default"]) and list(trainable(model)) == trained
    model.set_adapter("self")
    expected["self"] = logits(model)
    assert_far(*expected.values())
    assert trainable(model) and all(".default." not in name for name in trainable(model))
    model.set_adapter("default")
    return model, expected


def test_save_all_and_load_each(base, two_adapters, tmp_path):
    model, expected = two_adapters
    loaded = peft.PeftModel.from_pretrained(base, save(model, tmp_path), is_trainable=False)
    loaded.load_adapter(str(tmp_path / "self"), "self")
    assert not trainable(loaded)
    assert torch.equal(logits(loaded), expected["default"])
    loaded.set_adapter("self")
    assert torch.equal(logits(loaded), expected["self"])


def test_save_one_that_is_inactive(base, two_adapters, tmp_path):
    model, expected = two_adapters
    save(model, tmp_path, selected_adapters=["self"])
    assert not (tmp_path / "adapter_config.json").exists()
    loaded = peft.PeftModel.from_pretrained(base, str(tmp_path / "self"), is_trainable=True)
    assert torch.equal(logits(loaded), expected["self"]) and trainable(loaded)


def test_loading_a_frozen_adapter_leaves_the_active_one_trainable(two_adapters, tmp_path):
    model, _ = two_adapters
    before = snapshot(model)
    model.load_adapter(f"{save(model, tmp_path)}/self", "frozen")
    assert_same(snapshot(model), before)


@pytest.mark.parametrize(("deleted", "left"), [("default", "self"), ("self", "default")])
def test_delete(two_adapters, deleted, left):
    model, expected = two_adapters
    model.delete_adapter(deleted)
    assert list(model.peft_config) == model.active_adapters == [left]
    assert torch.equal(logits(model), expected[left])
    assert not any(deleted in name.split(".") for name, _ in model.named_parameters())


def test_nested_disable_adapter(base, two_adapters):
    model, expected = two_adapters
    before = snapshot(model)
    with model.disable_adapter():
        with model.disable_adapter():
            assert torch.equal(logits(model), logits(base))
        assert torch.equal(logits(model), logits(base))
    assert torch.equal(logits(model), expected["default"])
    assert_same(snapshot(model), before)


def test_to_reaches_inactive_adapters(two_adapters):
    model, _ = two_adapters
    assert sum(".self." in name for name, _ in model.named_parameters()) >= 6
    assert all(tensor.is_meta for tensor in model.to("meta").state_dict().values())


def test_unload_gives_back_the_untouched_base(base, two_adapters):
    model, _ = two_adapters
    bare = model.unload()
    assert repr(bare) == repr(base) and torch.equal(logits(bare), logits(base))
    assert_same(snapshot(bare), snapshot(base))
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in bare.model.layers.modules())
    assert not bare.model._forward_pre_hooks
    assert torch.equal(logits(peft.get_peft_model(bare, prompt_config())), logits(base))


def test_merging_is_explained(base):
    with pytest.raises(AdapterError, match="cannot be merged.*second softmax"):
        trained_adapter(base).merge_and_unload()


@needs("0.11", "get_model_status", peft)
def test_model_status(base):
    status = trained_adapter(base).get_model_status()
    assert (status.num_adapter_layers, status.enabled, status.active_adapters) == (2, True, ["default"])


@needs("0.10", "adapter_names", peft)
def test_a_classifier_head_trains_and_reloads(tmp_path):
    base = tiny_model(auto_class=AutoModelForSequenceClassification)
    model = trained_adapter(base, task_type="SEQ_CLS")
    assert sum("score" in name for name in trainable(model)) == 1
    base.score.reset_parameters()
    assert torch.equal(logits(peft.PeftModel.from_pretrained(base, save(model, tmp_path))), logits(model))


@pytest.mark.parametrize("names", [["embed_tokens", "lm_head"], ["layers.2.mlp", "o_proj"]])
def test_modules_to_save(base, names, tmp_path):
    model = trained_adapter(base, modules_to_save=names)
    assert all(any(name in key and value.any() for key, value in gradients(model).items()) for name in names)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(base, save(model, tmp_path))), logits(model))


@needs("0.15", "trainable_token_indices", peft)
@pytest.mark.parametrize("tied", [False, True])
def test_trainable_tokens(tied, tmp_path):
    base = tiny_model(tie_word_embeddings=tied)
    model = trained_adapter(base, trainable_token_indices=IDS[0, :2].tolist())
    assert any("trainable_tokens_delta" in name and value.any() for name, value in gradients(model).items())
    reloaded = peft.PeftModel.from_pretrained(copy.deepcopy(base), save(model, tmp_path))
    assert torch.equal(logits(reloaded), logits(model))
    assert torch.equal(logits(model.unload()), logits(base))


@pytest.fixture
def saved_adapter(base_folder, tmp_path):
    config = LlamaAdapterConfig(adapter_layers=2, task_type="CAUSAL_LM")
    model = trained_adapter(AutoModelForCausalLM.from_pretrained(base_folder), config)
    return save(model, tmp_path / "adapter"), logits(model)


def test_auto_peft_model(saved_adapter):
    folder, expected = saved_adapter
    word_tokenizer().save_pretrained(folder)  # as Trainer does. Without one, peft 0.8 looks for it on the hub.
    assert_near(logits(peft.AutoPeftModelForCausalLM.from_pretrained(folder)), expected)


@by_folder
def test_from_pretrained_and_transformers_own_adapter_methods(saved_adapter, base, tmp_path):
    folder, expected = saved_adapter
    model, _ = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert_near(logits(model), expected)
    assert model.active_adapters() == ["default"] and not trainable(model)
    assert_near(logits(peft.PeftModel.from_pretrained(copy.deepcopy(base), save(model, tmp_path / "again"))), expected)
    model.disable_adapters()
    assert_near(logits(model), logits(base))
    model.enable_adapters()
    model.add_adapter(prompt_config(adapter_layers=3), "new")
    assert_near(logits(model), logits(base))
    assert len(trainable(model)) == 6
    model.set_adapter("default")
    assert_near(logits(model), expected)


@needs("4.57", "loading modules_to_save by folder")
def test_a_classifier_by_folder(base_folder, tmp_path):
    model = trained_adapter(AutoModelForSequenceClassification.from_pretrained(base_folder), task_type="SEQ_CLS")
    assert_near(logits(AutoModelForSequenceClassification.from_pretrained(save(model, tmp_path))), logits(model))


@by_folder
def test_pipeline(saved_adapter, base_folder):
    folder, expected = saved_adapter
    pipeline = transformers.pipeline("text-generation", model=folder, tokenizer=base_folder, device="cpu")
    assert_near(logits(pipeline.model), expected)
    assert pipeline("w5 w6", max_new_tokens=2)[0]["generated_text"].startswith("w5 w6")


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_offload(saved_adapter, base_folder, tmp_path, place):
    """On a machine without a GPU, device_map never offloads to the CPU, so that case uses accelerate's own call."""

    def offloaded_base():
        if place == "cpu":
            return accelerate.cpu_offload(AutoModelForCausalLM.from_pretrained(base_folder), torch.device("cpu"))
        device_map = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], "cpu")
        device_map |= {"model.layers.0": "cpu", "model.layers.1": "cpu", "model.layers.2": "disk"}
        return AutoModelForCausalLM.from_pretrained(base_folder, device_map=device_map, offload_folder=str(tmp_path))

    folder, expected = saved_adapter
    model = peft.get_peft_model(offloaded_base(), prompt_config())
    assert any(parameter.is_meta for parameter in model.parameters())
    assert all(gradient.any() for gradient in gradients(pretend_trained(model)).values())
    loaded = peft.PeftModel.from_pretrained(offloaded_base(), folder, offload_folder=str(tmp_path))
    assert_near(logits(loaded), expected)


def test_an_adapter_that_is_itself_offloaded(base):
    model = trained_adapter(base)
    expected, tensors = logits(model), peft.get_peft_model_state_dict(model)
    accelerate.cpu_offload(model, torch.device("cpu"))
    assert_near(logits(model), expected)
    with pytest.raises(AdapterError, match="offloaded"):
        peft.set_peft_model_state_dict(model, tensors)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_independent(base, duplicate):
    model = trained_adapter(base)
    expected, twin = logits(model), duplicate(model)
    pretend_trained(model)
    assert torch.equal(logits(twin), expected)
    assert torch.equal(logits(twin.unload()), logits(base))


def test_a_pickle_opens_in_a_new_process(base, tmp_path):
    model = trained_adapter(base)
    (tmp_path / "model.pkl").write_bytes(pickle.dumps((model, IDS, logits(model))))
    load = "model, ids, expected = pickle.load(open('model.pkl', 'rb'))"
    check = "assert model(input_ids=ids).logits.allclose(expected, atol=1e-5)"
    python("-c", f"import pickle, trl_gqa_adapter.auto; {load}; {check}", cwd=tmp_path)


def test_two_threads_generate_at_once(base):
    model, prompts = trained_adapter(base), [tokens(1, 5), tokens(2, 9, seed=2)]

    def scores(ids):
        return torch.stack(generate(model, ids, output_scores=True, return_dict_in_generate=True).scores)[..., 3:]

    expected, in_the_same_layer = [scores(ids) for ids in prompts], Barrier(2, timeout=60)
    top = model.get_base_model().model.layers[-1].self_attn
    top.q_proj.register_forward_hook(lambda *_: (in_the_same_layer.wait(), None)[1])
    with ThreadPoolExecutor(2) as pool:
        for actual, alone in zip(pool.map(scores, prompts), expected, strict=True):
            assert_near(actual, alone)


def test_beam_search(base):
    model = trained_adapter(base)
    found = generate(model, num_beams=3)
    assert torch.equal(found, generate(model, num_beams=3, use_cache=False))
    assert not torch.equal(found, generate(base, num_beams=3))


@needs("4.38", "the static cache")
def test_static_cache(base):
    model = trained_adapter(base)
    for _ in range(2):  # the second generation reuses the cache, and must not reuse the prompt's keys
        expected = generate(pretend_trained(model), use_cache=False)
        assert torch.equal(generate(model, cache_implementation="static"), expected)


@needs("4.37", "compiling Llama as one graph")
@pytest.mark.parametrize("checkpointing", [False, True])
def test_compile_fullgraph(base, checkpointing):
    if checkpointing and (not since("4.51") or since("5.0")):
        pytest.skip("the bare model's checkpoints do not compile as one graph here")
    torch.compiler.reset()
    model = trained_adapter(base).train(checkpointing)
    inputs = {"input_ids": IDS, "use_cache": False}
    expected = gradients(model, **inputs)
    if checkpointing:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_near(dict(zip(expected, gradients(compiled, **inputs).values(), strict=True)), expected)
    with model.disable_adapter():
        assert_near(logits(compiled, use_cache=False), logits(base))


@needs("4.51", "compiled decoding")
def test_compiled_decoding_with_a_static_cache(base):
    torch.compiler.reset()
    model = trained_adapter(base)
    plain = copy.deepcopy(model)
    inner = model.get_base_model()
    inner.forward = torch.compile(inner.forward, fullgraph=True, backend="eager")
    assert torch.equal(generate(model, cache_implementation="static"), generate(plain))


def test_checkpointing_survives_a_reference_pass_between_forward_and_backward(base):
    model = trained_adapter(base).train()
    expected = gradients(model)
    enable_checkpointing(model, reentrant=True)
    model.zero_grad()
    loss = model(input_ids=IDS, labels=IDS).loss
    with model.disable_adapter():
        logits(model)
    loss.backward()
    assert_near({name: parameter.grad for name, parameter in trainable(model).items()}, expected)


def test_tensor_parallelism_is_refused(base):
    base._tp_size = 2  # what from_pretrained(tp_plan=...) records
    with pytest.raises(AdapterError, match="tensor parallelism"):
        new_adapter(base)


def test_one_config_serves_models_of_different_depths():
    config = LlamaAdapterConfig()
    counts = [len(trainable(new_adapter(tiny_model(num_hidden_layers=depth), config))) for depth in (3, 6)]
    assert counts == [2, 8]
