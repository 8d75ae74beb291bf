"""What "supported" means for a model type."""

import copy
import re

import peft
import torch
from oracles import family_logits, with_scaled_outputs
from tiny import (
    IDS,
    assert_far,
    assert_near,
    generate,
    logits,
    new_adapter,
    pretend_trained,
    prompt_config,
    save,
    trainable,
)

from trl_gqa_adapter import LlamaAdapterConfig, LlamaAdapterV2Config
from trl_gqa_adapter.models.decoder import find_decoder
from trl_gqa_adapter.models.norms import listed_offset, measured_offset
from trl_gqa_adapter.models.sites import sites_of


def prompts_by_path(model):
    tensors = peft.get_peft_model_state_dict(model)
    paths = {key.rpartition(".")[0] for key in tensors if key.endswith("adaption_gate")}
    return {
        path.removeprefix("base_model.model."): (tensors[f"{path}.adaption_prompt"], tensors[f"{path}.adaption_gate"])
        for path in paths
    }


def check_family(base, folder, use_cache=True):
    ours = {"adapter_layers": 2, "task_type": "CAUSAL_LM"}
    for config in (prompt_config(), LlamaAdapterConfig(**ours, gate="per_head"), LlamaAdapterV2Config(**ours)):
        check_config(base, config, folder, use_cache)

    norms = [site.module for layer in find_decoder(base).layers for site in sites_of(layer) if not site.input_width]
    assert list(map(listed_offset, norms)) == list(map(measured_offset, norms))

    model = pretend_trained(new_adapter(base, LlamaAdapterV2Config(adapter_layers=0)))
    expected, merged = logits(model), model.merge_and_unload()
    assert_near(logits(merged), expected)
    assert merged.state_dict().keys() == base.state_dict().keys()
    changed = [key for key, value in base.state_dict().items() if not torch.equal(merged.state_dict()[key], value)]
    assert not [key for key in changed if re.search(r"expert|router|\.gate\.|vision|visual|embed_tokens|lm_head", key)]


def check_config(base, config, folder, use_cache):
    model, bare = new_adapter(base, config), logits(base)
    assert torch.equal(logits(model), bare)

    scaled = with_scaled_outputs(base, peft.get_peft_model_state_dict(pretend_trained(model)))
    expected = family_logits(scaled, prompts_by_path(model), IDS)
    assert_far(expected, bare)
    assert_near(logits(model), expected)

    options = {"use_cache": use_cache, "output_logits": True, "return_dict_in_generate": True}
    decoded = generate(model, tokens=3, do_sample=False, **options)
    assert_near(torch.stack(decoded.logits, 1), logits(model, decoded.sequences[:, :-1])[:, -3:])

    model(input_ids=IDS, use_cache=False).logits.square().mean().backward()
    assert len(trainable(model)) == len(peft.get_peft_model_state_dict(model)) >= 4
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in trainable(model).values())

    reloaded = peft.PeftModel.from_pretrained(copy.deepcopy(base), save(model, folder))
    assert torch.equal(logits(reloaded), logits(model))
