"""A short run, whose checkpoints from released code are fixtures. Run this file with that code to add one.

python tests/support/checkpoint_fixture.py NAME   # it starts with format1 or format2, which chooses the config
"""

import shutil
import sys
import tempfile

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file
from training import ROOT, plain_trainer

import trl_gqa_adapter

FIXTURES = ROOT / "tests/fixtures"


def fixture_base():
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig.from_pretrained(FIXTURES / "base")).eval()
    base.load_state_dict(load_file(FIXTURES / "base/model.safetensors"))
    return base


def four_steps(folder, config):
    base = fixture_base()
    for layer in base.model.layers:  # so that the step sizes depend on the input's unit
        layer.input_layernorm.weight.data /= 4
    batch, callbacks = {"input_ids": torch.arange(8)[None]}, [trl_gqa_adapter.NEFTuneCallback]
    options = {"save_strategy": "steps", "save_steps": 2, "weight_decay": 0.1, "learning_rate": 3e-3}
    return plain_trainer(peft.get_peft_model(base, config), folder, callbacks, batch, optim="adamw_torch", **options)


def config_of(fixture):
    """With today's defaults, as a script that names no step size gets them."""
    shape = {"adapter_len": 3, "adapter_layers": 2, "task_type": "CAUSAL_LM"}
    if fixture.startswith("format2"):
        return trl_gqa_adapter.LlamaAdapterV2Config(**shape)
    return trl_gqa_adapter.LlamaAdapterConfig(**shape, modules_to_save=["lm_head"])


if __name__ == "__main__":
    trl_gqa_adapter.patch()
    with tempfile.TemporaryDirectory() as scratch:
        trainer, folder = four_steps(scratch, config_of(sys.argv[1])), FIXTURES / "checkpoints" / sys.argv[1]
        trainer.train()
        unneeded = shutil.ignore_patterns("README.md", "training_args.bin", "rng_state.pth")
        shutil.copytree(f"{scratch}/checkpoint-2", folder, ignore=unneeded)
    save_file(peft.get_peft_model_state_dict(trainer.model), folder / "expected.safetensors")
