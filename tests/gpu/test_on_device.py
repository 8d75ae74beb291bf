"""What a GPU could break in a pass through the model."""

import contextlib
import copy

import accelerate
import peft
import pytest
import torch
from device_checks import CONFIGS, TOLERANCES, adapted, each_config, installed, oracle
from family_models import family_model
from tiny import (
    IDS,
    assert_far,
    assert_near,
    gradients,
    logits,
    needs,
    needs_gpu,
    new_adapter,
    pretend_trained,
    save,
    trainable,
    v2_config,
)

from trl_gqa_adapter.models import families
from trl_gqa_adapter.neftune.noise import EmbeddingNoise

pytestmark = needs("4.57", "the GPU checks")


def true_gradients(model):
    scaled = (name.rpartition(".") for name in trainable(model))
    parts = ((model.get_submodule(owner), kind) for owner, _, kind in scaled)
    return torch.cat([(getattr(part, kind).grad / part.step_size(kind)).flatten() for part, kind in parts]).cpu()


@each_config
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("backend", ["eager", "sdpa", pytest.param("flash_attention_2", marks=installed("flash_attn"))])
def test_logits_and_gradients_match_the_oracle(base, load, device, method, dtype, backend):
    if backend == "flash_attention_2" and (dtype == torch.float32 or device.type == "cpu"):
        pytest.skip("FlashAttention needs 16 bits and a GPU")
    model = adapted(load(dtype=dtype, attn_implementation=backend), method)
    actual, (expected, leaves) = model(input_ids=IDS.to(device)).logits.cpu(), oracle(base.to(dtype), model)
    assert_near(actual, expected, TOLERANCES[dtype])
    assert_far(expected, logits(base))

    direction = torch.randn_like(expected)
    for output in (actual, expected):
        (output * direction).sum().backward()
    theirs = torch.cat([leaf.grad.flatten() for leaf in leaves.values()])
    assert_near(true_gradients(model), theirs, 3 * TOLERANCES[dtype])


@each_config
def test_a_new_adapter_starts_as_it_does_on_the_cpu(base, load, device, method):
    def seeded(model):
        torch.manual_seed(1)
        return peft.get_peft_model(model, CONFIGS[method]())

    there, here = seeded(load()), seeded(copy.deepcopy(base))
    assert_near(logits(there, IDS.to(device)).cpu(), logits(base), TOLERANCES[torch.float32])
    assert all(value.device.type == device.type for value in (*there.parameters(), *there.buffers()))
    for (_, ours), (_, theirs) in zip(there.named_buffers(), here.named_buffers(), strict=True):
        assert_near(ours.cpu(), theirs)
    torch.testing.assert_close(there.cpu().state_dict(), here.state_dict(), rtol=1e-3, atol=1e-4)


@needs_gpu
@needs("5.27", "every family")
@pytest.mark.parametrize("model_type", sorted(families.FAMILIES))
def test_a_family_as_on_the_cpu(device, tmp_path, model_type):
    base = family_model(model_type)
    there = pretend_trained(new_adapter(copy.deepcopy(base).to(device), v2_config()))
    here = peft.PeftModel.from_pretrained(base, save(there, tmp_path), is_trainable=True).eval()
    outputs = [each(input_ids=IDS.to(each.device), use_cache=False).logits.cpu() for each in (there, here)]
    assert_near(*outputs, TOLERANCES[torch.float32])
    for output in outputs:
        output.square().mean().backward()
    assert_near(true_gradients(there), true_gradients(here), 3 * TOLERANCES[torch.float32])


@needs_gpu
@each_config
@pytest.mark.parametrize("way", ["torch.compile", "cuda_graphs", "flex_attention"])
def test_compiled_kernels_give_the_same_gradients(load, device, method, way):
    torch.compiler.reset()
    model, inputs = adapted(load(), method).train(), {"input_ids": IDS.to(device), "labels": IDS.to(device)}
    expected = gradients(model, **inputs)
    if way == "flex_attention":
        model.set_attn_implementation(way)
    else:
        model.compile(fullgraph=True, mode="reduce-overhead" if way == "cuda_graphs" else None)
    for _ in range(3):  # a CUDA graph is replayed from the third pass, and the adapter must count as having run
        assert_near(gradients(model, **inputs), expected, 3 * TOLERANCES[torch.float32])


@each_config
@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_an_offloaded_base(base, load, device, tmp_path, method, place):
    def offloaded():
        if place == "cpu" and device.type == "cpu":  # where device_map would not offload
            return accelerate.cpu_offload(load(), device)
        resident = [
            "model.embed_tokens",
            "model.rotary_emb",
            "model.norm",
            "lm_head",
            "model.layers.0",
            "model.layers.1",
        ]
        device_map = dict.fromkeys(resident, device.index if device.type == "cuda" else "cpu")
        return load(device_map={**device_map, "model.layers.2": place}, offload_folder=str(tmp_path))

    model = adapted(offloaded(), method)
    assert any(parameter.is_meta for parameter in model.parameters())
    expected = oracle(base, model)[0]
    loaded = peft.PeftModel.from_pretrained(
        offloaded(), save(model, tmp_path / "adapter"), offload_folder=str(tmp_path)
    )
    for each in (model, loaded):
        assert_near(logits(each, IDS.to(device)).cpu(), expected, TOLERANCES[torch.float32])


@contextlib.contextmanager
def raising_on_a_sync(device):
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")


@each_config
def test_neftune_and_the_adapter_never_wait_for_the_device(load, device, method):
    model, ids = adapted(load(attn_implementation="eager"), method).train(), IDS.to(device)
    mask = torch.zeros(2, 1, 12, 12, device=device).masked_fill(torch.ones(12, 12, device=device).triu(1) > 0, -1e9)
    inputs = {"input_ids": ids, "attention_mask": mask, "use_cache": False}  # transformers would inspect a 2-D mask
    clean = model(**inputs).logits
    EmbeddingNoise(model, 5.0, "example", lambda: True)
    model(**inputs)
    with raising_on_a_sync(device):
        noisy = model(**inputs).logits
        noisy.sum().backward()
    assert_far(noisy, clean)
