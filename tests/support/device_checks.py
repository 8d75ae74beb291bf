"""What the checks in this folder share. `--device cuda` runs them on a GPU, and the suite runs some on the CPU."""

import functools
from importlib.util import find_spec

import peft
import pytest
import torch
from oracles import llama_batch_logits
from tiny import IDS, pretend_trained, prompt_config, trainable, v2_config

from trl_gqa_adapter import LlamaAdapterConfig

CONFIGS = {
    "adaption_prompt": prompt_config,
    "llama_adapter": functools.partial(LlamaAdapterConfig, "CAUSAL_LM", adapter_layers=2, gate="per_head"),
    "v2": v2_config,
}
TOLERANCES = {torch.float32: 2e-3, torch.float16: 0.02, torch.bfloat16: 0.12}
each_config = pytest.mark.parametrize("method", CONFIGS)


def installed(package):
    return pytest.mark.skipif(not find_spec(package), reason=f"{package} is not installed")


def adapted(base, method):
    return pretend_trained(peft.get_peft_model(base, CONFIGS[method]())).eval()


def oracle(base, model):
    """Its logits, and the tensors that they were made from, by parameter name."""
    saved = {key: value.cpu().requires_grad_() for key, value in peft.get_peft_model_state_dict(model).items()}
    gates = {key: value for key, value in saved.items() if key.endswith("adaption_gate")}
    prompts = {int(key.split(".")[-3]): (saved[key.replace("_gate", "_prompt")], gate) for key, gate in gates.items()}
    leaves = {name: saved[name.replace(".adaption.adapters.default", "")] for name in trainable(model)}
    return llama_batch_logits(base, prompts, IDS, saved), leaves
