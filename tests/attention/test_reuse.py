"""Whatever changes an adapter takes effect at the next token."""

import copy
import tempfile
from contextlib import ExitStack

import peft
import pytest
import torch
import transformers
from tiny import (
    IDS,
    assert_far,
    assert_near,
    generate,
    gradients,
    logits,
    lora_config,
    needs,
    pretend_trained,
    prompt_config,
    save,
    trainable,
    trained_adapter,
    v2_config,
)

pytestmark = needs("4.46", "a cache object that a pass returns")
each_config = pytest.mark.parametrize("make_config", [prompt_config, v2_config])


def take_a_step(model, _):
    with torch.enable_grad():
        gradients(model)
    torch.optim.Adam(trainable(model).values(), 1e-2).step()


def edit_in_secret(model, _):
    for parameter in trainable(model).values():
        parameter.data.mul_(1.5)


def hotswap(model, _):
    hotswap_adapter = pytest.importorskip("peft.utils.hotswap").hotswap_adapter
    with tempfile.TemporaryDirectory() as folder:
        hotswap_adapter(model, save(pretend_trained(copy.deepcopy(model)), folder), "default")


def rescale(model, until_the_end):
    from peft.helpers import rescale_adapter_scale

    until_the_end.enter_context(rescale_adapter_scale(model, 0.25))


def disable(model, until_the_end):
    until_the_end.enter_context(model.disable_adapter())


@each_config
@pytest.mark.parametrize("change", [take_a_step, edit_in_secret, hotswap])
def test_with_a_cache_that_is_kept(base, make_config, change):
    model, cache = trained_adapter(base, make_config()), transformers.DynamicCache()
    logits(model, IDS[:, :5], past_key_values=cache)
    twin, before = copy.deepcopy(cache), logits(model, IDS[:, 5:], past_key_values=copy.deepcopy(cache))
    change(model, None)
    assert_far(after := logits(model, IDS[:, 5:], past_key_values=cache), before)
    assert torch.equal(after, logits(model, IDS[:, 5:], past_key_values=twin))


def options_that_call(function, way, model):
    class Streamer(transformers.generation.streamers.BaseStreamer):
        def put(self, ids):
            return function() if ids.dim() == 1 else None

        def end(self): ...

    if way == "hook":
        model.get_output_embeddings().register_forward_hook(lambda *_: function())
    return {
        "hook": {},
        "processor": {"logits_processor": [lambda ids, scores: function() or scores]},
        "streamer": {"streamer": Streamer()},
    }[way]


@each_config
@pytest.mark.parametrize("way", ["processor", "streamer", "hook"])
@pytest.mark.parametrize(
    ("change", "has_lora"), [(edit_in_secret, False), (rescale, False), (rescale, True), (disable, True)]
)
def test_inside_generate(base, make_config, way, change, has_lora):
    model = trained_adapter(base, make_config())
    if has_lora:
        model = pretend_trained(peft.get_peft_model(model, lora_config(target_modules=["k_proj", "v_proj"]))).eval()
    twin, pending = copy.deepcopy(model), [change]
    with ExitStack() as until_the_end:
        options = options_that_call(lambda: pending.pop()(model, until_the_end) if pending else None, way, model)
        result = generate(model, tokens=2, do_sample=False, output_logits=True, return_dict_in_generate=True, **options)
        logits(twin, past_key_values=(cache := transformers.DynamicCache()))
        change(twin, until_the_end)
        assert_near(result.logits[1], logits(twin, result.sequences[:, 12:13], past_key_values=cache)[:, 0])
