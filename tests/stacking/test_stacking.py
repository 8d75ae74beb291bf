"""A prompt under or over another method: the top stage alone trains, switches and is saved."""

import copy
import math

import peft
import pytest
import torch
import transformers
from tiny import (
    IDS,
    assert_far,
    assert_near,
    assert_refused_untouched,
    logits,
    lora_config,
    model_state,
    needs,
    pretend_trained,
    prompt_config,
    save,
    since,
    tiny_model,
    trainable,
    trained_adapter,
    v2_config,
)
from training import PAIRS, assert_same, evaluate_every, plain_trainer, snapshot, trl_trainer

from trl_gqa_adapter import AdapterError, LlamaAdapterConfig, unpatch

HEAD = {"modules_to_save": ["lm_head"]}
SAVE_ONCE = {"max_steps": 1, "save_strategy": "steps", "save_steps": 1}
wraps_projections = needs("0.7", "LoRA beside V2", peft)
has_tokens = needs("0.15", "trainable_token_indices", peft)
CONFIGS = {
    "prompt": prompt_config,
    "prompt+head": lambda: LlamaAdapterConfig(task_type="CAUSAL_LM", **HEAD),
    "prompt+tokens": lambda: prompt_config(trainable_token_indices=IDS[0, :2].tolist()),
    "v2": v2_config,
    "lora": lambda: lora_config(target_modules=["q_proj", "k_proj", "o_proj"]),
    "lora+head": lambda: lora_config(**HEAD),
    "tuning": lambda: peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"),
}
STACKS = [
    ("prompt", "lora"),
    ("prompt", "tuning"),
    ("prompt+head", "lora"),
    ("prompt+head", "lora+head"),
    pytest.param("prompt+tokens", "lora", marks=has_tokens),
    pytest.param("v2", "lora", marks=wraps_projections),
    pytest.param("lora", "v2", marks=wraps_projections),
    ("lora", "prompt"),
    ("lora+head", "prompt"),
    ("lora+head", "prompt+head"),
]
ROUTES = {
    "inner model": lambda base, folder: peft.PeftModel.from_pretrained(base, folder).get_base_model(),
    "PeftModel": peft.PeftModel.from_pretrained,
    "load_adapter": lambda base, folder: (base.load_adapter(folder), base)[1],
}
every_stack = pytest.mark.parametrize(("lower", "upper"), STACKS)


def new_base():
    return tiny_model(tie_word_embeddings=True)


def loader(lower, folder, route="inner model"):
    """Saves a trained adapter. Returns a function that loads it onto a new base."""
    if route == "load_adapter" and "+" in lower and not since("4.57"):
        pytest.skip("this release loads no extra modules into a plain model")
    model = trained_adapter(new_base(), CONFIGS[lower]())
    saved = save(model, folder)
    assert_near(logits(ROUTES[route](new_base(), saved)), logits(model))
    return lambda: ROUTES[route](new_base(), saved)


def trained_over(lower, upper):
    model = peft.get_peft_model(lower, CONFIGS[upper]()).eval()
    for parameter in trainable(model).values():
        parameter.data += 0.1
    return model


@every_stack
@pytest.mark.parametrize("route", ROUTES)
def test_a_stack_trains_saves_resumes_and_reloads(lower, upper, route, tmp_path):
    with_lower = loader(lower, tmp_path / "lower", route)
    alone, model = logits(with_lower()), peft.get_peft_model(with_lower(), CONFIGS[upper]()).eval()
    if upper != "tuning":
        assert_near(logits(model), alone)
    alone_trains = trainable(peft.get_peft_model(new_base(), CONFIGS[upper]()))
    assert len(trainable(model)) == len(alone_trains)

    trainer = plain_trainer(model, tmp_path / "run", save_strategy="steps", save_steps=2)
    trainer.train()
    trainer.save_model()
    expected = logits(model.eval())
    assert_far(expected[:, -12:], alone)
    with model.disable_adapter():
        assert_near(logits(model), alone)
    assert torch.equal(logits(model), expected)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(with_lower(), str(tmp_path / "run"))), expected)

    if upper == "tuning" and not since("4.37"):
        return  # this Trainer cannot resume prompt tuning
    resumed = peft.get_peft_model(with_lower(), CONFIGS[upper]())
    plain_trainer(resumed, tmp_path / "again").train(str(tmp_path / "run/checkpoint-2"))
    assert_same(snapshot(resumed), snapshot(model))


@every_stack
def test_the_upper_adapter_is_refused_without_the_one_below(lower, upper, tmp_path):
    with_lower, with_another = loader(lower, tmp_path / "lower"), loader(lower, tmp_path / "another")
    impostor = pretend_trained(peft.get_peft_model(new_base(), CONFIGS[lower]()))
    save(pretend_trained(impostor), tmp_path / "another")
    trainer = plain_trainer(peft.get_peft_model(with_lower(), CONFIGS[upper]()), tmp_path / "run", **SAVE_ONCE)
    trainer.train()
    folder, named = str(tmp_path / "run/checkpoint-1"), f"trained over the .* adapter 'default' from {tmp_path}/lower"
    for model in (new_base(), with_another()):
        assert_refused_untouched(model, lambda model=model: peft.PeftModel.from_pretrained(model, folder), named)
    bare = new_base()
    if upper != "tuning":
        assert_refused_untouched(bare, lambda: bare.load_adapter(folder), named)
    with pytest.raises(AdapterError, match=named):
        plain_trainer(peft.get_peft_model(bare, CONFIGS[upper]()), tmp_path / "again").train(folder)
    unpatch()
    with pytest.raises((KeyError, ValueError), match="needs trl_gqa_adapter"):
        peft.PeftModel.from_pretrained(new_base(), folder)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("lower", "upper"), [("prompt", "lora"), ("lora", "prompt")])
def test_the_lower_adapter_is_recognised_in_16_bits(lower, upper, dtype, tmp_path):
    with_lower = loader(lower, tmp_path / "lower")
    model = trained_over(with_lower(), upper)
    reloaded = peft.PeftModel.from_pretrained(with_lower().to(dtype), save(model, tmp_path / "upper"))
    assert_near(logits(reloaded.float()), logits(model), 0.1)


def test_a_base_that_has_the_lower_adapter_merged_in(tmp_path):
    lora = trained_adapter(new_base(), lora_config())
    model = pretend_trained(peft.get_peft_model(copy.deepcopy(lora).get_base_model(), prompt_config(), "top"), "top")
    folder = f"{save(model, tmp_path)}/top"
    config = peft.PeftConfig.from_pretrained(folder)
    del config.auto_mapping["trl_gqa_adapter"]
    reloaded = peft.PeftModel.from_pretrained(lora.merge_and_unload(), folder, config=config)
    assert_near(logits(reloaded), logits(model.eval()))


def test_saving_a_stack_leaves_the_users_config_as_it_was(tmp_path):
    config = lora_config()
    save(peft.get_peft_model(loader("prompt", tmp_path / "lower")(), config), tmp_path / "upper")
    plain = peft.get_peft_model(new_base(), config)
    assert config.auto_mapping is None
    assert torch.equal(
        logits(peft.PeftModel.from_pretrained(new_base(), save(plain, tmp_path / "upper"))), logits(plain)
    )


@pytest.mark.parametrize("lower", ["lora", "lora+head"])
def test_unloading_a_prompt_gives_back_the_adapter_below(lower):
    lora = trained_adapter(new_base(), CONFIGS[lower]())
    before, tensors = model_state(lora), peft.get_peft_model_state_dict(lora)
    model = peft.get_peft_model(lora.get_base_model(), CONFIGS["prompt+head"]())
    model.add_adapter("other", prompt_config())
    model.set_adapter("other")
    if lower == "lora+head":
        with pytest.raises(AdapterError, match="stacked on 'default'"):
            peft.get_peft_model_state_dict(lora)
    model.unload()
    assert model_state(lora) == before and lora.config.tie_word_embeddings
    assert_same(peft.get_peft_model_state_dict(lora), tensors)


@pytest.mark.parametrize("lower", ["prompt", "prompt+head"])
def test_unloading_a_lora_gives_back_the_prompt_below(lower, tmp_path):
    with_lower = loader(lower, tmp_path / "lower")
    model = pretend_trained(peft.get_peft_model(with_lower(), lora_config())).unload()
    assert model.active_adapters() == ["default"] and torch.equal(logits(model), logits(with_lower()))
    model.disable_adapters()
    assert_near(logits(model), logits(new_base()))


def test_a_merged_lora_keeps_the_prompt_and_is_not_saved_without_it(tmp_path):
    model = pretend_trained(peft.get_peft_model(loader("prompt", tmp_path / "lower")(), CONFIGS["lora"]())).eval()
    expected, merged = logits(model), model.merge_and_unload()
    assert_near(logits(merged), expected)
    with pytest.raises(AdapterError, match="would load without it"):
        save(merged, tmp_path / "merged")


def test_a_failed_stage_leaves_the_prompt_as_it_was():
    model = trained_adapter(new_base(), **HEAD)
    before = model_state(model)
    with pytest.raises(ValueError, match="not found"):
        peft.get_peft_model(model, lora_config(target_modules=["absent"]))
    assert model_state(model) == before
    model.set_adapter("default")


def test_the_lower_peft_model_says_that_it_was_taken_over(tmp_path):
    lower = trained_adapter(new_base())
    peft.get_peft_model(lower, lora_config())
    for action in (lambda: save(lower, tmp_path), lambda: lower.set_adapter("default")):
        with pytest.raises(AdapterError, match="stacked on them"):
            action()


def both_trainable(how):
    if how == "injected":
        model = trained_adapter(new_base())
        peft.inject_adapter_in_model(lora_config(), model.get_base_model(), "lora")
    else:
        lower, upper = how.split(" under ")
        model = peft.get_peft_model(trained_adapter(new_base(), CONFIGS[lower]()).get_base_model(), CONFIGS[upper]())
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(parameter.requires_grad or "lora_" in name or "adaption_" in name)
    return model


@pytest.mark.parametrize("how", ["injected", "prompt under lora", "prompt under tuning", "lora under prompt"])
def test_two_trainable_methods_are_refused_before_the_first_step(how, tmp_path):
    model = both_trainable(how)
    before = snapshot(model)
    for action in (
        plain_trainer(model, tmp_path).train,
        lambda: model.train()(input_ids=IDS),
        lambda: save(model, tmp_path),
    ):
        with pytest.raises(AdapterError, match="only one of them would be saved"):
            action()
    assert_same(snapshot(model), before)


def test_a_lora_that_the_peft_model_would_not_save_is_refused(tmp_path):
    model = trained_adapter(new_base(), **HEAD)
    expected = logits(model)
    peft.inject_adapter_in_model(lora_config(), model.get_base_model(), "lora")
    assert_near(logits(model), expected)
    with pytest.raises(AdapterError, match="saves only its adaption prompts"):
        plain_trainer(model, tmp_path).train()


@pytest.mark.parametrize(("lower", "upper"), [("prompt", "lora"), ("lora", "prompt")])
def test_a_plain_model_runs_a_stack_and_names_both(lower, upper, tmp_path):
    model = trained_over(loader(lower, tmp_path / "lower")(), upper)
    plain = new_base()
    plain.load_adapter(str(tmp_path / "lower"), "lower")
    plain.load_adapter(save(model, tmp_path / "upper"), "upper")
    assert plain.active_adapters() == ["upper", "lower"]
    assert_near(logits(plain), logits(model))


@pytest.mark.parametrize("extras", [{"task_type": "SEQ_CLS"}, {"task_type": "SEQ_CLS", "modules_to_save": ["o_proj"]}])
def test_add_adapter_with_a_head_restores_it_or_is_refused(extras, tmp_path):
    base = tiny_model(auto_class=transformers.AutoModelForSequenceClassification)
    model = copy.deepcopy(base)
    if not since("0.16", peft):
        return assert_refused_untouched(model, lambda: model.add_adapter(prompt_config(**extras)), "get_peft_model")
    model.add_adapter(prompt_config(**extras))
    at_step, batch = {}, {"input_ids": IDS, "labels": torch.tensor([0, 1])}

    class Record(transformers.TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            at_step[state.global_step] = snapshot(model)

    worst_wins = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    options = {"save_strategy": "steps", "save_steps": 2, **evaluate_every(2), "learning_rate": 1e-3}
    trainer = plain_trainer(model, tmp_path, [Record], batch, **options, **worst_wins)
    trainer.train()
    trainer.save_model()
    assert any("score" in name for name in at_step[2])
    assert_same(snapshot(model), at_step[2])
    assert torch.equal(logits(peft.PeftModel.from_pretrained(copy.deepcopy(base), str(tmp_path))), logits(model.eval()))
    base.add_adapter(prompt_config(**extras))
    plain_trainer(base, tmp_path / "again", batch=batch, learning_rate=1e-3).train(str(tmp_path / "checkpoint-2"))
    assert_same(snapshot(base), at_step[4])


def first_dpo_loss(model, folder, config=None):
    trainer = trl_trainer("DPO", model, PAIRS, folder, config, beta=1.0, max_steps=2)
    trainer.train()
    first, second = (entry["loss"] for entry in trainer.state.log_history[:2])
    assert second != pytest.approx(first, abs=1e-4)
    return first


@needs("4.57", "today's trainers")
@pytest.mark.parametrize(("lower", "upper"), [("prompt+head", "lora"), ("lora+head", "prompt")])
def test_dpos_reference_includes_the_adapter_below(lower, upper, tmp_path):
    model = loader(lower, tmp_path / "lower", "load_adapter")()
    assert first_dpo_loss(model, tmp_path, CONFIGS[upper]()) == pytest.approx(math.log(2), abs=1e-3)


@needs("5.27", "TRL's copy of a trained adapter")
@pytest.mark.parametrize("what", ["saved norms", "the base's norms", "lora over a prompt"])
def test_dpos_reference_is_a_true_copy(what, tmp_path):
    if what == "lora over a prompt":
        model = pretend_trained(peft.get_peft_model(loader("prompt", tmp_path / "lower")(), lora_config()))
    else:
        saved = ["input_layernorm"] if what == "saved norms" else None
        model = trained_adapter(new_base(), LlamaAdapterConfig(task_type="CAUSAL_LM", modules_to_save=saved))
        for name, parameter in model.named_parameters():
            if "input_layernorm" in name and "original_module" not in name:
                parameter.data *= 2.5
    assert first_dpo_loss(model, tmp_path) == pytest.approx(math.log(2), abs=1e-3)


def test_a_plain_model_with_two_active_adapters_is_refused_before_it_trains(tmp_path):
    model = new_base()
    for name in ("a", "b"):
        model.add_adapter(prompt_config(), name)
    model.set_adapter(["a", "b"])
    with pytest.raises(AdapterError, match="only one active adapter"):
        plain_trainer(model, tmp_path).train()
