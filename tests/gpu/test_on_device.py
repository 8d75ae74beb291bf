"""What a GPU could break. `pytest tests/gpu --device cuda` runs it there, and the suite runs it on the CPU."""

import contextlib
import copy
import functools
from importlib.util import find_spec

import accelerate
import peft
import pytest
import torch
import transformers
from oracles import llama_batch_logits
from tiny import (
    IDS,
    assert_far,
    assert_near,
    generate,
    logits,
    needs,
    pretend_trained,
    prompt_config,
    save,
    tiny_model,
    trainable,
    v2_config,
)
from training import QUANTIZATIONS, assert_adapter_learns, plain_trainer, sft_trainer, snapshot

from trl_gqa_adapter import LlamaAdapterConfig, NEFTuneCallback
from trl_gqa_adapter.neftune.noise import EmbeddingNoise

pytestmark = needs("4.57", "the GPU checks")

# Wide enough for FlashAttention's heads and bitsandbytes' blocks.
SHAPE = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4}
CONFIGS = {
    "adaption_prompt": prompt_config,
    "llama_adapter": functools.partial(LlamaAdapterConfig, "CAUSAL_LM", adapter_layers=2, gate="per_head"),
    "v2": v2_config,
}
TOLERANCES = {torch.float32: 2e-3, torch.float16: 0.02, torch.bfloat16: 0.12}
each_config = pytest.mark.parametrize("method", CONFIGS)


def installed(package):
    return pytest.mark.skipif(not find_spec(package), reason=f"{package} is not installed")


@pytest.fixture
def base():
    return tiny_model(**SHAPE)


@pytest.fixture
def load(base, tmp_path, device):
    folder = save(base, tmp_path / "base")
    return functools.partial(transformers.AutoModelForCausalLM.from_pretrained, folder, device_map={"": device})


@pytest.fixture
def on_device(device):
    """Trainer's options."""
    return {"use_cpu": device.type == "cpu"}


def adapted(base, method):
    return pretend_trained(peft.get_peft_model(base, CONFIGS[method]())).eval()


def oracle(base, model):
    """Its logits, and the tensors that they were made from, by parameter name."""
    saved = {key: value.cpu().requires_grad_() for key, value in peft.get_peft_model_state_dict(model).items()}
    gates = {key: value for key, value in saved.items() if key.endswith("adaption_gate")}
    prompts = {int(key.split(".")[-3]): (saved[key.replace("_gate", "_prompt")], gate) for key, gate in gates.items()}
    leaves = {name: saved[name.replace(".adaption.adapters.default", "")] for name in trainable(model)}
    return llama_batch_logits(base, prompts, IDS, saved), leaves


def true_gradients(model):
    scaled = (name.rpartition(".") for name in trainable(model))
    parts = ((model.get_submodule(owner), kind) for owner, _, kind in scaled)
    return torch.cat([(getattr(part, kind).grad / part.scale(kind)).flatten() for part, kind in parts]).cpu()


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
    there, here = (peft.get_peft_model(each, CONFIGS[method]()) for each in (load(), copy.deepcopy(base)))
    assert_near(logits(there, IDS.to(device)).cpu(), logits(base), TOLERANCES[torch.float32])
    assert all(value.device.type == device.type for value in (*there.parameters(), *there.buffers()))
    for (_, ours), (_, theirs) in zip(there.named_buffers(), here.named_buffers(), strict=True):
        assert_near(ours.cpu(), theirs)


@each_config
def test_the_gradient_scaler(load, device, method):
    model, ids = adapted(load(dtype=torch.float16), method).train(), IDS.to(device)
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**40, backoff_factor=2.0**-32)
    optimizer, start, moved = torch.optim.AdamW(trainable(model).values(), lr=1e-3), snapshot(model), []
    for _ in range(2):
        with torch.autocast(device.type, torch.float16):
            scaler.scale(model(input_ids=ids, labels=ids).loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        moved.append({not torch.equal(value, start[name]) for name, value in snapshot(model).items()})
    assert moved == [{False}, {True}]  # the first step overflows, and is skipped
    assert all(value.isfinite().all() for value in snapshot(model).values())


@each_config
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_sft_with_checkpointing_and_neftune(load, on_device, tmp_path, method, precision):
    if precision == "fp16" and on_device["use_cpu"]:
        pytest.skip("Trainer's fp16 needs a GPU")
    model = adapted(load(dtype=torch.bfloat16 if precision == "bf16" else torch.float16), method)
    options = {precision: True, "gradient_checkpointing": True, "max_steps": 12, "learning_rate": 1e-3}
    assert_adapter_learns(sft_trainer(model, tmp_path, callbacks=[NEFTuneCallback], **options, **on_device))


@installed("bitsandbytes")
@each_config
@pytest.mark.parametrize("quantization", ["4bit", "8bit"])
def test_a_quantized_base(base, load, device, on_device, tmp_path, method, quantization):
    config = transformers.BitsAndBytesConfig(**QUANTIZATIONS[quantization], bnb_4bit_compute_dtype=torch.bfloat16)
    quantized = functools.partial(load, dtype=torch.bfloat16, quantization_config=config)
    model = adapted(quantized(), method)
    assert_adapter_learns(plain_trainer(model, tmp_path, bf16=True, learning_rate=1e-3, **on_device))
    reloaded = peft.PeftModel.from_pretrained(quantized(), save(model, tmp_path / "adapter"))
    actual = logits(reloaded, IDS.to(device)).cpu()
    assert_near(actual, logits(model.eval(), IDS.to(device)).cpu(), 0.1)
    errors = [(actual - expected).norm() for expected in (oracle(base, model)[0], logits(base))]
    assert errors[0] < errors[1]  # quantizing loses too much for a tighter bound


@each_config
def test_compiled_decoding_with_a_static_cache(load, device, method):
    """On a GPU, this records CUDA graphs and replays them, also after the adapter has changed."""
    torch.compiler.reset()
    model, ids = adapted(load(), method), IDS.to(device)
    settings = transformers.CompileConfig(fullgraph=True, **({} if device.type == "cuda" else {"backend": "eager"}))
    settings._compile_all_devices = True
    if device.type == "cpu":
        settings.mode = None
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    for _ in range(2):
        result = generate(
            pretend_trained(model), ids, cache_implementation="static", compile_config=settings, **options
        )
        expected = logits(model, result.sequences[:, :-1])[:, -5:]
        assert_near(torch.stack(result.logits, 1), expected, TOLERANCES[torch.float32])
    assert hasattr(model.get_base_model(), "_compiled_call")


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


@each_config
def test_activation_offloading(load, on_device, tmp_path, method):
    if on_device["use_cpu"]:
        pytest.skip("TRL's activation offloading needs a GPU")
    ends = []
    for is_on in (False, True):
        torch.manual_seed(0)
        model = adapted(load(), method)
        sft_trainer(model, tmp_path, activation_offloading=is_on, learning_rate=1e-4, **on_device).train()
        ends.append(logits(model.eval(), IDS.to(model.device)))
    assert_near(*ends, TOLERANCES[torch.float32])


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
