"""What a GPU could break in a training run."""

import functools

import accelerate
import peft
import pytest
import torch
import transformers
from device_checks import TOLERANCES, adapted, each_config, installed, oracle
from tiny import (
    IDS,
    assert_near,
    enable_checkpointing,
    logits,
    needs,
    needs_gpu,
    relative_error,
    save,
    tokens,
    trainable,
    v2_config,
)
from training import (
    PAIRS,
    QUANTIZATIONS,
    TEXTS,
    assert_adapter_learns,
    assert_same,
    plain_trainer,
    sft_trainer,
    snapshot,
    trl_trainer,
)

from trl_gqa_adapter import NEFTuneCallback, SeamError
from trl_gqa_adapter.neftune.noise import EmbeddingNoise

pytestmark = needs("4.57", "the GPU checks")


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
@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=needs_gpu)])
def test_sft_with_checkpointing_and_neftune(load, on_device, tmp_path, method, precision):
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


@needs_gpu
@each_config
def test_activation_offloading(load, on_device, tmp_path, method):
    ends = []
    for is_on in (False, True):
        torch.manual_seed(0)
        model = adapted(load(), method)
        sft_trainer(model, tmp_path, activation_offloading=is_on, learning_rate=1e-4, **on_device).train()
        ends.append(logits(model.eval(), IDS.to(model.device)))
    assert_near(*ends, TOLERANCES[torch.float32])


@needs_gpu
@each_config
@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_resume_is_exact(load, on_device, tmp_path, method, precision, dtype):
    options = {precision: True, "save_strategy": "steps", "save_steps": 6, "max_steps": 10, "learning_rate": 1e-3}
    unbroken, resumed = (adapted(load(dtype=dtype), method) for _ in range(2))
    assert_adapter_learns(plain_trainer(unbroken, tmp_path, [NEFTuneCallback], **options, **on_device))
    plain_trainer(resumed, tmp_path, [NEFTuneCallback], **options, **on_device).train(str(tmp_path / "checkpoint-6"))
    assert_same(snapshot(resumed), snapshot(unbroken))


@needs_gpu
@each_config
@pytest.mark.parametrize(
    ("trainer", "columns", "options"),
    [("DPO", PAIRS, {}), ("GRPO", {"prompt": TEXTS}, {"num_generations": 2, "max_completion_length": 6, "beta": 0.1})],
)
def test_preference_and_rl_trainers(load, on_device, tmp_path, method, trainer, columns, options):
    model = adapted(load(dtype=torch.bfloat16), method)
    assert_adapter_learns(trl_trainer(trainer, model, columns, tmp_path, bf16=True, **options, **on_device))


@needs_gpu
@each_config
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_data_parallel(load, device, method, reentrant):
    """Trainer's way with several GPUs and no launcher. Here, both replicas lie on one."""
    model, ids = adapted(load(), method).train(), IDS.to(device)
    if reentrant is not None:
        enable_checkpointing(model, reentrant)
    found = []
    for each in (model, torch.nn.DataParallel(model, [device, device])):
        model.zero_grad()
        each(input_ids=ids, labels=ids, use_cache=False).loss.mean().backward()
        found.append({name: parameter.grad for name, parameter in trainable(model).items()})
    assert_near(*found, TOLERANCES[torch.float32])


@needs_gpu
def test_neftune_under_data_parallel(load, device):
    model, ids = adapted(load(), "v2").train(), IDS.to(device)
    mask, clean = torch.ones_like(ids), model.get_input_embeddings()(ids)
    mask[1, 3:] = 0
    EmbeddingNoise(model, 5.0, "example", lambda: True)
    output = torch.nn.DataParallel(model, [device, device])(
        input_ids=ids, attention_mask=mask, use_cache=False, output_hidden_states=True
    )
    largest = (output.hidden_states[0] - clean).abs().amax((1, 2))
    assert_near(largest, 5.0 / (mask.sum(1) * clean.shape[-1]).sqrt(), 0.03)


def skip_without_fp8():
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")


@needs_gpu
@needs("5.27", "a backward pass through FP8Linear")
def test_an_fp8_checkpoint_takes_ordinary_steps(load, on_device, device, tmp_path):
    skip_without_fp8()
    moved = []
    for options in ({}, {"quantization_config": transformers.FineGrainedFP8Config()}):
        model = peft.get_peft_model(load(dtype=torch.bfloat16, **options), v2_config())
        before = logits(model.eval(), IDS.to(device))
        plain_trainer(model, tmp_path, max_steps=1, learning_rate=1e-3, **on_device).train()
        moved.append(relative_error(logits(model.eval(), IDS.to(device)), before))
    assert moved[0] / 4 < moved[1] < moved[0] * 4


@needs_gpu
@installed("torchao")
def test_accelerates_fp8_training_is_refused(load, device):
    skip_without_fp8()
    accelerator = accelerate.Accelerator(mixed_precision="fp8", kwargs_handlers=[accelerate.utils.AORecipeKwargs()])
    model = accelerator.prepare(adapted(load(dtype=torch.bfloat16), "v2").train())
    with pytest.raises(SeamError, match="was replaced"):
        model(input_ids=tokens(2, 16).to(device))


@needs_gpu
@installed("liger_kernel")
@needs("5.27", "a Liger that has LigerMLP")
def test_ligers_fused_mlp_is_refused(load, device):
    from liger_kernel.transformers import LigerMLP

    base = load(dtype=torch.bfloat16)
    base.model.layers[1].mlp = LigerMLP(base.config).to(device, torch.bfloat16)
    with pytest.raises(SeamError, match="of layer 1 .* fused kernel"):
        logits(adapted(base, "v2"), IDS.to(device))


@needs_gpu
def test_fp16_autocast_with_a_massive_activation(load, device):
    base = load(dtype=torch.float16)
    down = base.model.layers[0].mlp.down_proj
    down.weight.data[:, :4] *= 0.01
    down.register_forward_pre_hook(lambda _, args: args[0].index_fill(-1, torch.arange(4, device=device), 30000))
    with torch.autocast("cuda", torch.float16):
        assert logits(peft.get_peft_model(base, v2_config()), IDS.to(device)).isfinite().all()
