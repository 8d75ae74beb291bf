"""Tiny random models, and the helpers that most tests share."""

import copy
import sys
from contextlib import contextmanager

import peft
import pytest
import torch
import transformers
from packaging.version import Version

from trl_gqa_adapter import AdapterError, LlamaAdapterV2Config

VOCAB = 96
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def since(version, library=transformers):
    return Version(library.__version__) >= Version(version)


def needs(version, feature, library=transformers):
    return pytest.mark.skipif(not since(version, library), reason=f"{feature} needs {library.__name__} {version}")


needs_gpu = pytest.mark.skipif("config.getoption('device') != 'cuda'", reason="needs --device cuda")


def tokens(*shape, seed=1):
    return torch.randint(3, VOCAB, shape, generator=torch.Generator().manual_seed(seed))


IDS = tokens(2, 12)


def from_config(config, auto_class=transformers.AutoModelForCausalLM, backend=None):
    """A model whose weights, biases and norms are all far from their neutral values."""
    torch.manual_seed(0)
    options = {"attn_implementation": backend} if backend and since("4.36") else {}
    model = auto_class.from_config(config, **options).float().eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if ".experts." in name:  # some releases leave these as uninitialised memory
                parameter.zero_()
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model


def tiny_model(model_type="llama", auto_class=transformers.AutoModelForCausalLM, backend=None, **overrides):
    return from_config(transformers.AutoConfig.for_model(model_type, **{**SHAPE, **overrides}), auto_class, backend)


def prompt_config(**options):
    return peft.AdaptionPromptConfig(**{"adapter_len": 5, "adapter_layers": 2, "task_type": "CAUSAL_LM", **options})


def v2_config(**options):
    return LlamaAdapterV2Config(**{"adapter_layers": 2, "task_type": "CAUSAL_LM", **options})


def lora_config(**options):
    return peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM", **options})


def new_adapter(base, config=None, **options):
    return peft.get_peft_model(copy.deepcopy(base), config or prompt_config(**options)).eval()


def pretend_trained(model, adapter="default"):
    """Move everything that the adapter trains. A gate left at zero would hide every fault."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if adapter in name.split("."):
                owner, _, kind = name.rpartition(".")
                is_gate = kind == "adaption_gate"
                step = torch.rand_like(parameter) * 0.5 + 0.4 if is_gate else torch.randn_like(parameter) * 0.2
                step = step / 8 if kind == "adaption_up" else step  # it meets a sum over the whole input
                parameter.add_(step / model.get_submodule(owner).step_size(kind) if "adaption_" in kind else step)
    return model


def trained_adapter(base, config=None, **options):
    return pretend_trained(new_adapter(base, config, **options))


def saved_prompts(model, adapter="default"):
    """{layer index: (prompt, gate)}, as they would be saved."""
    tensors = peft.get_peft_model_state_dict(model, adapter_name=adapter)
    return {
        int(key.split(".")[-3]): (prompt.clone(), tensors[key.replace("adaption_prompt", "adaption_gate")].clone())
        for key, prompt in tensors.items()
        if key.endswith("adaption_prompt")
    }


def trainable(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def gradients(model, **inputs):
    model.zero_grad()
    model(**{"labels": IDS, **(inputs or {"input_ids": IDS})}).loss.backward()
    return {name: parameter.grad.clone() for name, parameter in trainable(model).items()}


@torch.no_grad()
def logits(model, ids=IDS, **inputs):
    return model(input_ids=ids, **inputs).logits


def generate(model, ids=IDS, tokens=5, **options):
    mask = torch.ones_like(ids)
    return model.generate(input_ids=ids, attention_mask=mask, min_new_tokens=tokens, max_new_tokens=tokens, **options)


def enable_checkpointing(model, reentrant):
    if since("4.35"):
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": reentrant})
    elif reentrant:
        model.gradient_checkpointing_enable()
    else:
        pytest.skip("non-reentrant checkpointing needs transformers 4.35")
    model.enable_input_require_grads()


def save(model, folder, **options):
    model.save_pretrained(str(folder), safe_serialization=True, **options)
    return str(folder)


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def assert_near(actual, expected, tolerance=1e-4):
    if isinstance(expected, dict):
        assert expected and actual.keys() == expected.keys()
        for name in expected:
            assert relative_error(actual[name], expected[name]) < tolerance, name
    else:
        assert actual.shape == expected.shape
        assert relative_error(actual, expected) < tolerance


def assert_far(actual, other):
    assert relative_error(actual, other) > 1e-3


def model_state(model):
    hooks = [len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules()]
    adapters = list(getattr(model, "peft_config", ())), model._hf_peft_config_loaded
    return repr(model), list(trainable(model)), hooks, adapters, logits(model).tolist()


@contextmanager
def adapter_reads():
    """The folders whose tensors are read, under whatever name PEFT's reader was imported."""
    reads = []

    def note(frame, event, _):
        if event == "call" and frame.f_code is peft.load_peft_weights.__code__:
            reads.append(frame.f_locals["model_id"])

    sys.setprofile(note)
    try:
        yield reads
    finally:
        sys.setprofile(None)


def assert_refused_untouched(model, action, match):
    before = model_state(model)
    with pytest.raises(AdapterError, match=match):
        action()
    assert model_state(model) == before
