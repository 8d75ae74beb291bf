"""Each listed model type against the oracle, and the refusal or registration of the others."""

import copy
import re
import sys

import peft
import pytest
import torch
import transformers
from family_checks import check_family, prompts_by_path
from family_models import family_model
from oracles import family_logits, llama_batch_logits
from tiny import (
    IDS,
    assert_near,
    enable_checkpointing,
    generate,
    gradients,
    logits,
    needs,
    new_adapter,
    prompt_config,
    saved_prompts,
    since,
    tiny_model,
    trainable,
    trained_adapter,
)
from training import ROOT, first_layer_inputs, plain_trainer

from trl_gqa_adapter import NEFTuneCallback, UnsupportedModelError, register_model_type
from trl_gqa_adapter.attention.dispatch_seam import probe_keys
from trl_gqa_adapter.attention.prompt_states import project_keys
from trl_gqa_adapter.models import families

LISTED = sorted({*families.FAMILIES, *families.MULTIMODAL_TYPES})
MAIN = """llama mistral mixtral ministral ministral3 llama4_text mistral3 qwen2 qwen2_moe qwen3 qwen3_moe gemma gemma2
gemma3_text gemma3 phi3 olmo2 olmo3 granite smollm3 cohere cohere2 starcoder2 glm4 gpt_oss qwen3_next"""
has_dispatch = needs("4.48", "the attention dispatch")


@pytest.fixture(autouse=True)
def forget_registrations():
    before = dict(families.FAMILIES), list(families.MODELING_MODULES)
    yield
    families.FAMILIES.clear()
    families.FAMILIES.update(before[0])
    families.MODELING_MODULES[:] = before[1]


@has_dispatch
@pytest.mark.parametrize("model_type", LISTED)
def test_family(model_type, tmp_path):
    if model_type == "qwen2_moe" and not since("5.0"):
        pytest.skip("this oracle needs the dispatch; the next test covers it")
    base = family_model(model_type)
    try:
        check_family(base, tmp_path)
    except UnsupportedModelError as error:
        if since("5.27") or "no dispatch" not in str(error):
            raise
        pytest.skip(str(error))


@pytest.mark.parametrize("backend", ["eager", "sdpa"])
def test_qwen2_moe_on_either_seam(backend):
    base = family_model("qwen2_moe", backend, mlp_only_layers=[0, 1, 2])  # dense, which is all that this oracle knows
    model = trained_adapter(base)
    assert_near(logits(model), llama_batch_logits(base, saved_prompts(model), IDS))
    with_experts = trained_adapter(family_model("qwen2_moe", backend))
    assert torch.equal(generate(with_experts), generate(with_experts, use_cache=False))
    assert all(gradient.any() for gradient in gradients(with_experts).values())


@pytest.mark.parametrize("backend", ["eager", "sdpa"])
def test_qwen2_on_either_seam(backend):
    base = family_model("qwen2", backend, sliding_window=256)
    model = trained_adapter(base)
    assert_near(logits(model), llama_batch_logits(base, saved_prompts(model), IDS))
    assert torch.equal(generate(model), generate(model, use_cache=False))


def test_the_docs_list_the_same_types():
    table = (ROOT / "docs/models.md").read_text(encoding="utf-8")
    rows = {
        kind: set(re.findall("`(.+?)`", names)) for kind, names in re.findall(r"^\| (\w+) \| (`.+) \|$", table, re.M)
    }
    expected = {
        keys.value: {name for name in families.FAMILIES if families.FAMILIES[name] is keys}
        for keys in families.KeySource
    }
    assert rows == {**expected, "multimodal": families.MULTIMODAL_TYPES}
    assert f"{len(LISTED)} model types" in table and f"{len(LISTED)} model types" in (ROOT / "README.md").read_text()


@has_dispatch
@pytest.mark.parametrize("model_type", MAIN.split())
def test_neftune(model_type, tmp_path):
    """The noise is defined against the table's rows, whatever the model multiplies them by, and wherever."""
    model, mask = family_model(model_type), (torch.arange(12) < torch.tensor([[4], [12]])).long()
    batch, rows = (
        {"input_ids": IDS, "attention_mask": mask, "token_type_ids": 0 * IDS},
        model.get_input_embeddings().weight[IDS].detach(),
    )
    if model_type != "gemma3":
        del batch["token_type_ids"]
    with first_layer_inputs(model.get_decoder() if model_type in families.MULTIMODAL_TYPES else model) as seen:
        logits(model, attention_mask=mask)
        plain_trainer(model, tmp_path, [NEFTuneCallback], batch, max_steps=1).train()
    (clean, _), (noisy, _) = seen
    noise = (noisy - clean) / (clean.norm() / rows.norm())
    assert noise[0, :4].abs().max().item() == pytest.approx(5 / (4 * 64) ** 0.5, rel=0.05)
    assert noise[1].abs().max().item() == pytest.approx(5 / (12 * 64) ** 0.5, rel=0.05)
    assert not noise[0, 4:].any()


def heads(x):
    return x.unflatten(-1, (2, -1)).transpose(0, 1)


def unit_rms(x, attention):
    return x / (x.square().mean(-1, keepdim=True) + attention.config.rms_norm_eps).sqrt()


def cohere_keys(x, attention):
    centred = heads(x @ attention.k_proj.weight.T)
    centred = centred - centred.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt() * attention.k_norm.weight[:, None]


KEYS_FROM_WEIGHTS = {
    "qwen2": lambda x, a: heads(x @ a.k_proj.weight.T + a.k_proj.bias),
    "qwen3": lambda x, a: unit_rms(heads(x @ a.k_proj.weight.T), a) * a.k_norm.weight,
    "gemma3_text": lambda x, a: unit_rms(heads(x @ a.k_proj.weight.T), a) * (1 + a.k_norm.weight),
    "olmo2": lambda x, a: heads(unit_rms(x @ a.k_proj.weight.T, a) * a.k_norm.weight),
    "llama4_text": lambda x, a: unit_rms(heads(x @ a.k_proj.weight.T), a),
    "phi3": lambda x, a: heads(x @ a.qkv_proj.weight[64:80].T),
    "cohere": cohere_keys,
}


@has_dispatch
@pytest.mark.parametrize("model_type", KEYS_FROM_WEIGHTS)
def test_the_prompts_keys_against_the_weights(model_type):
    model, inputs = new_adapter(family_model(model_type)), {}
    attention, prompt = model.get_base_model().model.layers[1].self_attn, torch.randn(1, 5, 64)
    with attention.register_forward_pre_hook(lambda _, args, kwargs: inputs.update(kwargs), with_kwargs=True):
        logits(model)
    is_probed = families.FAMILIES[model_type] is families.KeySource.PROBE
    keys, _ = (probe_keys if is_probed else project_keys)(attention, prompt, inputs)
    assert_near(keys[0], KEYS_FROM_WEIGHTS[model_type](prompt[0], attention))


@has_dispatch
@pytest.mark.skipif(since("5.27"), reason="SDPA refuses a soft-cap")
def test_sdpa_ignores_the_soft_cap_for_the_prompt_too():
    model = trained_adapter(family_model("gemma2", backend="sdpa"))
    uncapped = family_model("gemma2", attn_logit_softcapping=None)
    assert_near(logits(model), family_logits(uncapped, prompts_by_path(model), IDS))


@has_dispatch
def test_a_hybrid_counts_only_its_softmax_layers():
    base = family_model("qwen3_next")
    assert {name.split(".")[4] for name in trainable(new_adapter(base))} == {"1", "3"}
    with pytest.raises(ValueError, match="adapter_layers must be a whole number from 1 to 2"):
        new_adapter(base, adapter_layers=3)


@has_dispatch
@pytest.mark.parametrize("model_type", ["gemma3", "mistral3"])
def test_the_vision_tower_is_left_alone(model_type):
    names = trainable(new_adapter(family_model(model_type), adapter_layers=3))
    assert len(names) == 6 and all("language_model" in name for name in names)


def test_an_unlisted_type_is_refused():
    base = tiny_model("bloom")
    with pytest.raises(UnsupportedModelError, match="'bloom'.*not among.*register_model_type"):
        peft.get_peft_model(base, prompt_config())
    assert len(trainable(base)) == len(list(base.parameters()))


@pytest.mark.skipif(since("4.48"), reason="every listed family has the dispatch")
def test_a_listed_type_without_the_dispatch_is_refused():
    with pytest.raises(UnsupportedModelError, match="'persimmon'.*no dispatch.*Upgrade transformers"):
        new_adapter(tiny_model("persimmon"))


REMOTE_CODE = """
from transformers.models.llama.modeling_llama import ALL_ATTENTION_FUNCTIONS, eager_attention_forward
from torch import nn

class RemoteAttention(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, self.num_key_value_groups = config, 1
        self.qkv, self.out = nn.Linear(64, 192), nn.Linear(64, 64)

    def forward(self, hidden_states, attention_mask=None, position_embeddings=None, **kwargs):
        q, k, v = self.qkv(hidden_states).unflatten(-1, (3, 8, 8)).permute(2, 0, 3, 1, 4)
        EDIT
        mixed, _ = eager_attention_forward(self, q, k, v, attention_mask, scaling=0.3, **kwargs)
        return self.out(mixed.flatten(2)), None
"""


def remote_model(tmp_path, monkeypatch, edit="pass"):
    name = f"remote_{tmp_path.name}"
    (tmp_path / f"{name}.py").write_text(REMOTE_CODE.replace("EDIT", edit))
    monkeypatch.syspath_prepend(tmp_path)
    __import__(name)
    model = tiny_model(backend="eager", use_cache=False)
    model.config.model_type = "remote"
    for layer in model.model.layers:
        layer.self_attn = sys.modules[name].RemoteAttention(model.config)
    return model.train()


@has_dispatch
def test_registering_remote_code(tmp_path, monkeypatch):
    base = remote_model(tmp_path, monkeypatch)
    with pytest.raises(UnsupportedModelError):
        new_adapter(base)
    before, random_state = copy.deepcopy(base), torch.get_rng_state()
    register_model_type(base)
    assert repr(base) == repr(before) and base.training and trainable(base).keys() == trainable(before).keys()
    assert torch.equal(torch.get_rng_state(), random_state)
    check_family(base.eval(), tmp_path, use_cache=False)


@has_dispatch
@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        ("eager_attention_forward(self, q, k, v, attention_mask, scaling=1.0, **kwargs)", "2 times"),
        ("kwargs = {}", "0 times"),
        ("k = k.cumsum(2)", "its neighbours"),
        ("k, v = vars(self.config).setdefault('shared', (k, v))", "its neighbours"),
        ("attention_mask = None", "not a causal softmax"),
    ],
)
def test_a_layout_that_we_would_get_wrong_is_not_registered(tmp_path, monkeypatch, edit, reason):
    base = remote_model(tmp_path, monkeypatch, edit)
    for action, match in ((register_model_type, reason), (new_adapter, "not among")):
        with pytest.raises(UnsupportedModelError, match=f"'remote'.*{match}"):
            action(base)


@has_dispatch
def test_remote_code_under_a_listed_name_is_refused(tmp_path, monkeypatch):
    base = remote_model(tmp_path, monkeypatch)
    base.config.model_type = "llama"
    with pytest.raises(UnsupportedModelError, match="comes from remote_"):
        new_adapter(base)


SHARED_KEYS = {"num_kv_shared_layers": 1, "vocab_size_per_layer_input": 96, "layer_types": ["full_attention"] * 3}


@has_dispatch
@pytest.mark.parametrize(
    ("model_type", "options", "reason"),
    [
        ("diffllama", {}, "2 times|do not look their function up"),
        ("deepseek_v32", {}, "sparse indexer"),
        ("gemma3n_text", {**SHARED_KEYS, "activation_sparsity_pattern": [0.0] * 3}, "shared from another layer"),
    ],
)
def test_real_types_that_we_would_get_wrong(model_type, options, reason):
    with pytest.raises(UnsupportedModelError, match=reason):
        register_model_type(family_model(model_type, **options))
    assert model_type in transformers.CONFIG_MAPPING and model_type not in families.FAMILIES


@needs("4.57", "compiling these families as one graph")
@pytest.mark.parametrize("model_type", ["qwen3", "phi3", "olmo2"])
def test_both_ways_of_finding_keys_compile_and_checkpoint(model_type):
    torch.compiler.reset()
    model = trained_adapter(family_model(model_type, backend="sdpa"))
    assert_near(logits(torch.compile(model, fullgraph=True, backend="eager"), use_cache=False), logits(model))
    expected = gradients(model.train())
    enable_checkpointing(model, reentrant=False)
    assert_near(gradients(model), expected)
