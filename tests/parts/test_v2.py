"""LlamaAdapterV2Config: its formula, its step sizes, merging, and what refuses it."""

import copy
import json
import pickle
import random

import accelerate
import peft
import pytest
import torch
import transformers
from oracles import llama_batch_logits
from safetensors.torch import load_file, save_file
from tiny import (
    IDS,
    assert_far,
    assert_near,
    assert_refused_untouched,
    enable_checkpointing,
    generate,
    gradients,
    logits,
    lora_config,
    model_state,
    needs,
    new_adapter,
    pretend_trained,
    prompt_config,
    save,
    saved_prompts,
    since,
    tiny_model,
    trainable,
    trained_adapter,
    v2_config,
)
from training import assert_same, plain_trainer

from trl_gqa_adapter import AdapterError, LlamaAdapterV2Config, SeamError, unpatch


@pytest.mark.parametrize("seed", range(8))
def test_logits_and_gradients_match_the_oracle(seed):
    draw = random.Random(seed)
    shape = {
        "num_key_value_heads": draw.choice([1, 2, 8]),
        **({"attention_bias": seed % 2 == 0} if since("4.35") else {}),
    }
    base, config = tiny_model(**shape), v2_config(adapter_layers=draw.randint(0, 3), rank=draw.choice([0, 1, 1, 3]))
    model = new_adapter(base, config)
    assert torch.equal(logits(model), logits(base))

    saved = {
        key: value.requires_grad_() for key, value in peft.get_peft_model_state_dict(pretend_trained(model)).items()
    }
    gates = {key: value for key, value in saved.items() if key.endswith("adaption_gate")}
    prompts = {int(key.split(".")[-3]): (saved[key.replace("_gate", "_prompt")], gate) for key, gate in gates.items()}
    actual, expected = model(input_ids=IDS).logits, llama_batch_logits(base, prompts, IDS, saved)
    assert_near(actual, expected)

    direction = torch.randn_like(actual)
    (actual * direction).sum().backward()
    (expected * direction).sum().backward()
    assert len(trainable(model)) == len(saved)
    for name, parameter in trainable(model).items():
        owner, _, kind = name.rpartition(".")
        theirs = saved[name.replace(".adaption.adapters.default", "")].grad
        assert_near(parameter.grad / model.get_submodule(owner).step_size(kind), theirs, 2e-3)


def test_every_projection_and_norm_of_every_layer_is_scaled(base):
    saved = peft.get_peft_model_state_dict(new_adapter(base, LlamaAdapterV2Config(task_type="CAUSAL_LM")))
    scaled = {key.removeprefix("base_model.model.").removesuffix(".adaption_scale") for key in saved if "_scale" in key}
    assert scaled == {key.removesuffix(".weight") for key in base.state_dict() if ".layers." in key and "weight" in key}


def test_it_has_under_a_seventh_of_loras_parameters():
    smollm2 = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    base = tiny_model(**smollm2, num_hidden_layers=1)
    projections = [name.rpartition(".")[2] for name, _ in base.named_modules() if name.endswith("_proj")]
    configs = LlamaAdapterV2Config(), lora_config(r=16, target_modules=projections)
    ours, loras = (sum(p.numel() for p in trainable(new_adapter(base, config)).values()) for config in configs)
    assert ours * 7 <= loras


@pytest.mark.parametrize(("layer", "taper"), [(0, 1 / 16), (1, 1 / 4), (2, 1)])
def test_a_step_moves_each_tensor_by_its_step_size(base, layer, taper):
    base.model.layers[layer].mlp.up_proj.weight.data.normal_(std=0.25)
    model = trained_adapter(base, v2_config(scale_step=2, down_step=32, up_step=16, up_taper=0.25))
    before = copy.deepcopy(peft.get_peft_model_state_dict(model))
    optimizer = torch.optim.Adam(trainable(model).values(), lr=1e-4, eps=1e-12)
    gradients(model)
    optimizer.step()
    after, site = peft.get_peft_model_state_dict(model), f"base_model.model.model.layers.{layer}.mlp.up_proj.adaption_"
    moved = [(after[site + kind] - before[site + kind]).abs().median().item() for kind in ("scale", "down", "up")]
    assert moved == pytest.approx([2e-4, 32e-4, 16e-4 * 0.25 * taper], rel=0.01)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_training_never_writes_to_the_base(base, dtype, tmp_path):
    model = new_adapter(base.to(dtype), v2_config())
    assert torch.equal(logits(model), logits(base))
    plain_trainer(model, tmp_path, learning_rate=3e-3).train()
    assert_far(logits(model.eval()), logits(base))
    with model.disable_adapter():
        assert torch.equal(logits(model), logits(base))
    assert model_state(bare := model.unload()) == model_state(base)
    assert_same(bare.state_dict(), base.state_dict())


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "extras",
    [
        {},
        {"modules_to_save": ["lm_head", "mlp"]},
        pytest.param({"trainable_token_indices": IDS[0, :2].tolist()}, marks=needs("0.15", "trainable tokens", peft)),
    ],
)
def test_without_prompts_it_merges_into_a_plain_model(extras, tied, tmp_path):
    base = tiny_model(tie_word_embeddings=tied)
    model = trained_adapter(base, v2_config(adapter_layers=0, rank=2, **extras))
    model.add_adapter("inactive", v2_config(**extras))
    expected, merged = logits(model), pretend_trained(model, "inactive").merge_and_unload()
    assert repr(merged) == repr(base) and model_state(merged)[2] == model_state(base)[2]
    folder = save(merged, tmp_path)
    unpatch()
    assert_near(logits(transformers.AutoModelForCausalLM.from_pretrained(folder)), expected)


def test_a_merge_that_cannot_be_done_changes_nothing(base):
    with_prompts, diverged = trained_adapter(base, v2_config()), trained_adapter(base, v2_config(adapter_layers=0))
    assert_refused_untouched(with_prompts, with_prompts.merge_and_unload, "second softmax.*adapter_layers=0")
    diverged.add_adapter("bad", v2_config(adapter_layers=0))
    next(p for name, p in diverged.named_parameters() if ".bad." in name).data.fill_(torch.nan)
    assert_refused_untouched(diverged, lambda: diverged.merge_and_unload(adapter_names=["default", "bad"]), "NaN")
    offloaded = trained_adapter(base, v2_config(adapter_layers=0))
    accelerate.cpu_offload(offloaded.get_base_model().model.layers[2], torch.device("cpu"))
    assert_refused_untouched(offloaded, offloaded.merge_and_unload, "offloaded")


@needs("4.57", "bitsandbytes on a CPU")
@pytest.mark.parametrize("bits", ["load_in_4bit", "load_in_8bit"])
def test_a_quantized_base_gets_the_same_step_sizes_and_does_not_merge(base, base_folder, bits):
    options = {"quantization_config": transformers.BitsAndBytesConfig(**{bits: True}), "device_map": "cpu"}
    quantized = transformers.AutoModelForCausalLM.from_pretrained(base_folder, **options)
    models = [peft.get_peft_model(each, v2_config(adapter_layers=0)) for each in (quantized, base)]
    assert_same(*({key: value for key, value in each.named_buffers() if key.endswith(".scales")} for each in models))
    with pytest.raises(AdapterError, match="quantized"):
        models[0].merge_and_unload()


@pytest.mark.parametrize("lora_is_on_top", [True, False])
def test_a_lora_beside_it_is_never_merged_wrongly(base, lora_is_on_top):
    configs = [v2_config(adapter_layers=0), lora_config(init_lora_weights=False)][:: 1 if lora_is_on_top else -1]
    lower = trained_adapter(base, configs[0])
    if not since("0.7", peft):
        return assert_refused_untouched(lower, lambda: peft.get_peft_model(lower.get_base_model(), configs[1]), "0.7")
    upper = pretend_trained(peft.get_peft_model(lower.get_base_model(), configs[1], "top"), "top").eval()
    lora = upper if lora_is_on_top else lower
    for merge in (lora.merge_and_unload, lora.merge_adapter):
        assert_refused_untouched(upper, merge, "scales the same projections")
    if not lora_is_on_top:
        expected = logits(upper)
        upper.merge_and_unload()
        assert_near(logits(lora.merge_and_unload()), expected)


def test_a_scaled_module_is_not_copied_by_another_adapter(base):
    model = trained_adapter(base, v2_config())
    assert_refused_untouched(model, lambda: model.add_adapter("b", prompt_config(modules_to_save=["mlp"])), "scales")
    assert_refused_untouched(base, lambda: peft.get_peft_model(base, v2_config(modules_to_save=["norm"])), "model.norm")


@pytest.mark.parametrize("reentrant", [True, False])
def test_gradient_checkpointing(base, reentrant):
    model = trained_adapter(base, v2_config()).train()
    expected = gradients(model)
    enable_checkpointing(model, reentrant)
    assert_near(gradients(model), expected)


@needs("4.37", "compiling Llama as one graph")
def test_compile_fullgraph(base):
    torch.compiler.reset()
    model = trained_adapter(base, v2_config())
    assert_near(logits(torch.compile(model, fullgraph=True, backend="eager"), use_cache=False), logits(model))


def test_generation_and_copies(base):
    model = trained_adapter(base, v2_config())
    assert torch.equal(generate(model), generate(model, use_cache=False))
    expected, twins = logits(model), [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    pretend_trained(model)
    assert all(torch.equal(logits(twin), expected) for twin in twins)


def test_an_offloaded_base(base, tmp_path):
    model = trained_adapter(base, v2_config())
    offloaded = accelerate.cpu_offload(base, torch.device("cpu"))
    assert_near(logits(peft.PeftModel.from_pretrained(offloaded, save(model, tmp_path))), logits(model))


@needs("4.51", "loading by folder")
def test_loading_by_folder(base_folder, tmp_path):
    model = trained_adapter(transformers.AutoModelForCausalLM.from_pretrained(base_folder), v2_config(scale_step=2))
    loaded = transformers.AutoModelForCausalLM.from_pretrained(save(model, tmp_path))
    assert torch.equal(logits(loaded), logits(model)) and loaded.peft_config["default"].scale_step == 2
    assert saved_prompts(loaded).keys() == {1, 2}


@pytest.mark.parametrize("layers", [0, 2])
def test_stock_peft_refuses_it_by_our_name(base, layers, tmp_path):
    folder = save(trained_adapter(base, v2_config(adapter_layers=layers)), tmp_path)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["auto_mapping"]["trl_gqa_adapter"]["format"] == 2
    unpatch()
    with pytest.raises((KeyError, ValueError), match="needs trl_gqa_adapter"):
        peft.PeftModel.from_pretrained(base, folder)
    with pytest.raises(SeamError, match="LlamaAdapterV2Config"):
        new_adapter(base, v2_config())


def test_a_file_without_one_of_its_scales_is_refused(base, tmp_path):
    path = f"{save(trained_adapter(base, v2_config()), tmp_path)}/adapter_model.safetensors"
    save_file({key: value for key, value in load_file(path).items() if "0.mlp.up_proj.adaption_scale" not in key}, path)
    match = r"missing: adaption_scale of layer 0 \(mlp.up_proj\)"
    assert_refused_untouched(base, lambda: peft.PeftModel.from_pretrained(base, str(tmp_path)), match)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("rank", -1),
        ("rank", 1.5),
        ("scale_step", 3),
        ("up_step", 0),
        ("up_taper", 0.3),
        ("up_taper", 2.0**-100),  # its square is zero in fp32
        ("adapter_layers", False),
    ],
)
def test_a_bad_field_is_named(base, field, value):
    with pytest.raises(AdapterError, match=field):
        new_adapter(base, v2_config(**{field: value}))


def test_second_derivatives_and_torch_func():
    model = trained_adapter(tiny_model(backend="eager"), v2_config())
    values = trainable(model)

    def loss(values):
        return torch.func.functional_call(model, values, (), {"input_ids": IDS}).logits.square().mean()

    def size(gradients):
        return sum(gradient.square().sum() for gradient in gradients)

    first = torch.autograd.grad(loss(values), list(values.values()), create_graph=True)
    second = dict(zip(values, torch.autograd.grad(size(first), list(values.values())), strict=True))
    assert_near(second, torch.func.grad(lambda values: size(torch.func.grad(loss)(values).values()))(values), 1e-3)


def test_a_hook_that_was_there_before_sees_the_scaled_output(base):
    seen, projection = [], base.model.layers[0].mlp.up_proj
    projection.register_forward_hook(lambda module, args, output: seen.append(output))
    pretend_trained(peft.get_peft_model(base, v2_config()))
    output = projection(torch.ones(1, 64))
    assert torch.equal(seen[0], output)
    assert_far(output, projection.weight.sum(1)[None])
