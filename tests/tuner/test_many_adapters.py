"""Several adapters on one base: a mixed batch, swapping one in, and rescaling."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from family_models import family_model
from tiny import (
    IDS,
    assert_far,
    assert_near,
    assert_refused_untouched,
    generate,
    logits,
    lora_config,
    needs,
    pretend_trained,
    prompt_config,
    save,
    tiny_model,
    tokens,
    trained_adapter,
    v2_config,
)

from trl_gqa_adapter import AdapterError, LlamaAdapterConfig

pytestmark = needs("0.13", "adapter_names", peft)

CONFIGS = {
    "default": prompt_config,
    "same_shape": prompt_config,
    "per_head": functools.partial(LlamaAdapterConfig, "CAUSAL_LM", adapter_len=3, adapter_layers=3, gate="per_head"),
    "v2": v2_config,
    "wider_v2": functools.partial(v2_config, rank=3, adapter_layers=0),
    "scales_only": functools.partial(v2_config, rank=0, adapter_len=5),
}
NAMES = ["v2", "__base__", "default", "wider_v2", "per_head", "v2", "scales_only", "same_shape"]
ROWS = tokens(len(NAMES), 7)


def with_adapters(base, **configs):
    model = trained_adapter(base)
    for name, make_config in (configs or CONFIGS).items():
        if name != "default":
            model.add_adapter(name, make_config())
            pretend_trained(model, name)
    return model.eval()


def row_by_row(model, names, run):
    found = []
    for name, row in zip(names, ROWS, strict=False):
        if name != "__base__":
            model.set_adapter(name)
        with model.disable_adapter() if name == "__base__" else contextlib.nullcontext():
            found.append(run(model, row[None]))
    return torch.cat(found)


@pytest.mark.parametrize(
    "model_type",
    ["llama", *(pytest.param(name, marks=needs("4.57", name)) for name in ("qwen3", "phi3", "gemma2", "opt"))],
)
def test_each_row_uses_its_own_adapter(model_type):
    model = with_adapters(tiny_model() if model_type == "llama" else family_model(model_type))
    expected = row_by_row(model, NAMES, logits)
    active = logits(model)
    assert_near(logits(model, ROWS, adapter_names=NAMES), expected)
    assert torch.equal(logits(model), active)


@pytest.mark.parametrize(
    "search", [{}, {"num_beams": 3}, {"num_beams": 3, "num_return_sequences": 2}, {"use_cache": False}]
)
def test_generation(base, search):
    model = with_adapters(base)
    expected = row_by_row(model, NAMES, lambda model, row: generate(model, row, **search))
    assert torch.equal(generate(model, ROWS, adapter_names=NAMES, **search), expected)


@pytest.mark.parametrize(
    "extras",
    [
        {"modules_to_save": ["lm_head"]},
        pytest.param({"trainable_token_indices": ROWS[:3, 0].tolist()}, marks=needs("0.15", "trainable tokens", peft)),
    ],
)
def test_saved_modules_follow_the_rows(base, extras):
    model = with_adapters(base, head=functools.partial(v2_config, **extras))
    names = ["head", "default", "__base__"]
    assert_near(logits(model, ROWS[:3], adapter_names=names), row_by_row(model, names, logits))
    model.set_adapter("head")
    assert_near(logits(model, ROWS[:2], adapter_names=names[1:]), row_by_row(model, names[1:], logits))


def test_two_threads_have_their_own_names(base):
    model, orders = with_adapters(base), [NAMES, NAMES[::-1][:3]] * 3
    expected = [generate(model, ROWS[: len(names)], adapter_names=names) for names in orders]
    with ThreadPoolExecutor(2) as pool:
        found = pool.map(lambda names: generate(model, ROWS[: len(names)], adapter_names=names), orders)
    assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("run", [logits, generate])
@pytest.mark.parametrize(
    ("names", "message"), [(["default", "absent"], "'absent'"), (["default"], "1 names.*2 rows"), ("ab", "a list")]
)
def test_wrong_names_are_refused(base, run, names, message):
    model = trained_adapter(base)
    assert_refused_untouched(model, lambda: run(model, adapter_names=names), message)


def test_training_is_refused_as_it_is_for_lora(base):
    with pytest.raises(AdapterError, match="training mode"):
        trained_adapter(base).train()(input_ids=IDS, adapter_names=["default"] * 2)


@needs("0.15", "hotswap_adapter", peft)
@pytest.mark.parametrize("make_config", [prompt_config, v2_config])
def test_hotswap(base, make_config, tmp_path):
    from peft.utils.hotswap import hotswap_adapter

    model, other = (trained_adapter(base, make_config()) for _ in range(2))
    for name, config in {"longer": make_config(adapter_len=7), "lora": lora_config()}.items():
        swap = functools.partial(
            hotswap_adapter, model, save(trained_adapter(base, config), tmp_path / name), "default"
        )
        assert_refused_untouched(model, swap, "shape|another method")
    parameters = [parameter.data_ptr() for parameter in model.parameters()]
    hotswap_adapter(model, save(other, tmp_path / "other"), "default")
    assert torch.equal(logits(model), logits(other))
    assert [parameter.data_ptr() for parameter in model.parameters()] == parameters  # so nothing is compiled again


@pytest.mark.parametrize("make_config", [prompt_config, v2_config])
def test_rescaling(base, make_config):
    from peft.helpers import rescale_adapter_scale

    model, halved = (trained_adapter(base, make_config()) for _ in range(2))
    whole, tensors = logits(model), peft.get_peft_model_state_dict(model)
    linear = ("adaption_gate", "adaption_scale", "adaption_up")
    peft.set_peft_model_state_dict(halved, {key: x / 2 if key.endswith(linear) else x for key, x in tensors.items()})
    with rescale_adapter_scale(model, 0.5):
        assert_near(logits(model), logits(halved))
        assert_far(logits(model), whole)
    with pytest.raises(KeyError), rescale_adapter_scale(model, 0):
        assert_near(logits(model), logits(base))
        raise KeyError
    assert torch.equal(logits(model), whole)


def test_averaging_is_refused(base):
    model = with_adapters(base)
    assert_refused_untouched(model, lambda: model.add_weighted_adapter(["default", "v2"], [1, 1], "mean"), "averaged")


@pytest.mark.parametrize("make_config", [prompt_config, v2_config])
@pytest.mark.parametrize("model_type", ["llama", pytest.param("olmo2", marks=needs("4.57", "a probed type"))])
def test_a_mixed_batch_of_loras_over_a_prompt(model_type, make_config):
    lora = lora_config(target_modules=["q_proj", "k_proj", "v_proj"])
    model = peft.get_peft_model(trained_adapter(tiny_model(model_type), make_config()), lora)
    model.add_adapter("other", lora)
    pretend_trained(pretend_trained(model), "other").eval()
    ids, names = IDS[:1].expand(3, -1), ["other", "__base__", "default"]
    mixed, decoded = logits(model, ids, adapter_names=names), generate(model, ids, adapter_names=names)
    for row, name in enumerate(names):
        model.set_adapter("default" if name == "__base__" else name)
        with model.disable_adapter() if name == "__base__" else contextlib.nullcontext():
            assert_near(mixed[row], logits(model, ids)[row])
            assert torch.equal(decoded[row], generate(model, ids)[row])


@needs("0.18", "has_active_enabled_adapter", peft)
def test_peft_knows_when_the_adapter_is_disabled(base):
    model = trained_adapter(base)
    with model.disable_adapter():
        with model.disable_adapter():
            assert not model.has_active_enabled_adapter
        assert not model.has_active_enabled_adapter
    assert model.has_active_enabled_adapter
