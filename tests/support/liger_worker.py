"""Trains each config without Liger and then with it, for tests/gpu/test_liger.py."""

import sys
from pathlib import Path

import peft
import torch
from tiny import pretend_trained, prompt_config, tiny_model, v2_config
from training import sft_trainer, snapshot

import trl_gqa_adapter.auto  # noqa: F401
from trl_gqa_adapter import LlamaAdapterConfig


def fill_the_interpreters_gaps():
    """It lacks CUDA's maths library, and leaves a kernel's float arguments as Python's."""
    import numpy
    import triton.language as tl
    from liger_kernel.ops import cross_entropy, geglu, rms_norm
    from triton.runtime import interpreter

    def as_tensor(value, convert=interpreter._implicit_cvt):
        if not isinstance(value, float):
            return convert(value)
        return tl.tensor(interpreter.TensorHandle(numpy.array([value], numpy.float32), tl.float32), tl.float32)

    interpreter._implicit_cvt = as_tensor
    rms_norm.rsqrt = lambda x: tl.rsqrt(x)
    geglu.tanh = cross_entropy.tanh = lambda x: 2 / (1 + tl.exp(-2 * x)) - 1


def step_taken(config, is_on):
    base = tiny_model(model_type, head_dim=16, num_attention_heads=4)  # on the CPU, as before the Trainer moves it
    model = pretend_trained(peft.get_peft_model(base, config))
    start = torch.cat([value.flatten() for value in snapshot(model).values()])
    options = {"optim": "sgd", "max_steps": 1, "use_liger_kernel": is_on and when == "by_the_trainer"}
    sft_trainer(model, folder, use_cpu=device == "cpu", learning_rate=1.0, **options).train()
    assert ("liger" in base.model.norm.forward.__module__) == is_on
    return torch.cat([value.flatten().cpu() for value in snapshot(model).values()]) - start


if __name__ == "__main__":
    device, model_type, when, folder = sys.argv[1:]
    configs = {"plain": prompt_config(), "v1": LlamaAdapterConfig("CAUSAL_LM"), "v2": v2_config()}
    results = {"stock": {name: step_taken(config, False) for name, config in configs.items()}}
    if device == "cpu":
        fill_the_interpreters_gaps()
    if when == "before_loading":
        import liger_kernel.transformers

        getattr(liger_kernel.transformers, f"apply_liger_kernel_to_{model_type}")(fused_linear_cross_entropy=False)
    results["liger"] = {name: step_taken(config, True) for name, config in configs.items()}
    torch.save(results, Path(folder, "steps.pt"))
