"""What "supported" means for a model type."""

import copy

import peft
import torch
from oracles import family_logits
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

from trl_gqa_adapter import LlamaAdapterConfig


def prompts_by_path(model):
    tensors = peft.get_peft_model_state_dict(model)
    paths = {key.rpartition(".")[0] for key in tensors}
    return {
        path.removeprefix("base_model.model."): (tensors[f"{path}.adaption_prompt"], tensors[f"{path}.adaption_gate"])
        for path in paths
    }


def check_family(base, folder, use_cache=True):
    for config in (prompt_config(), LlamaAdapterConfig(adapter_layers=2, gate="per_head", task_type="CAUSAL_LM")):
        check_config(base, config, folder, use_cache)


def check_config(base, config, folder, use_cache):
    model, bare = new_adapter(base, config), logits(base)
    assert torch.equal(logits(model), bare)

    expected = family_logits(base, prompts_by_path(pretend_trained(model)), IDS)
    assert_far(expected, bare)
    assert_near(logits(model), expected)

    options = {"use_cache": use_cache, "output_logits": True, "return_dict_in_generate": True}
    decoded = generate(model, tokens=3, do_sample=False, **options)
    assert_near(torch.stack(decoded.logits, 1), logits(model, decoded.sequences[:, :-1])[:, -3:])

    model(input_ids=IDS, use_cache=False).logits.square().mean().backward()
    assert len(trainable(model)) == 4
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in trainable(model).values())

    reloaded = peft.PeftModel.from_pretrained(copy.deepcopy(base), save(model, folder))
    assert torch.equal(logits(reloaded), logits(model))
