"""The logs show whether an adapter learns, and a run that has hardly moved it says so."""

import warnings
from importlib import import_module

import peft
import pytest
import torch
from tiny import lora_config, needs, new_adapter, prompt_config, trained_adapter, v2_config
from training import PAIRS, plain_trainer, sft_trainer, trl_trainer
from transformers import TrainerCallback

from trl_gqa_adapter import LlamaAdapterConfig


def complaints(trainer, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.train(**options)
    return [str(each.message) for each in caught if "hardly moved" in str(each.message)]


@pytest.mark.parametrize("make_config", [prompt_config, v2_config, lora_config])
def test_callbacks_get_the_true_sizes(base, tmp_path, make_config):
    class Reporter(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            reported.append(dict(logs))

    reported = []
    trainer = sft_trainer(base, tmp_path, make_config(), [Reporter()], logging_steps=2)
    trainer.train()
    tensors, expected = peft.get_peft_model_state_dict(trainer.model), {}
    for kind in ("gate", "scale"):
        if values := [value.flatten() for key, value in tensors.items() if key.endswith(f"adaption_{kind}")]:
            expected[f"adapter_{kind}"] = pytest.approx(torch.cat(values).abs().mean().item())
    for logs in (reported[1], trainer.state.log_history[1]):
        assert {key: value for key, value in logs.items() if key.startswith("adapter_")} == expected


def test_they_are_read_at_logging_steps_only(base, tmp_path, monkeypatch):
    progress = import_module("trl_gqa_adapter.patches.trainer.progress")
    read, steps = progress.true_values, []
    trainer = plain_trainer(new_adapter(base), tmp_path, max_steps=7, logging_steps=3)
    monkeypatch.setattr(progress, "true_values", lambda *x: steps.append(trainer.state.global_step) or read(*x))
    trainer.train()
    trainer.evaluate()
    assert steps == [0, 3, 6, 7]


@pytest.mark.parametrize("make_model", [new_adapter, trained_adapter])
@pytest.mark.parametrize(
    ("config", "rate"), [(prompt_config(), 0.01), (LlamaAdapterConfig(), 0.001), (v2_config(), 0.001)]
)
def test_a_run_that_hardly_moved_names_a_rate_that_works(base, tmp_path, make_model, config, rate):
    (message,) = complaints(plain_trainer(make_model(base, config), tmp_path, learning_rate=2e-5))
    assert f"Try learning_rate={rate}." in message
    assert not complaints(plain_trainer(make_model(base, config), tmp_path, learning_rate=rate, max_steps=8))


def test_a_resumed_run_is_judged_as_a_whole(base, tmp_path):
    options = {"save_strategy": "steps", "save_steps": 7, "max_steps": 8, "learning_rate": 1e-3}
    plain_trainer(new_adapter(base, v2_config()), tmp_path, **options).train()
    resumed = plain_trainer(new_adapter(base, v2_config()), tmp_path, **options)
    assert not complaints(resumed, resume_from_checkpoint=str(tmp_path / "checkpoint-7"))


@needs("4.57", "today's DPOTrainer")
def test_only_a_supervised_run_gets_advice(base_folder, tmp_path):
    assert complaints(sft_trainer(base_folder, tmp_path, v2_config(), learning_rate=1e-5))
    assert not complaints(trl_trainer("DPO", base_folder, PAIRS, tmp_path, v2_config(), learning_rate=1e-5))


@pytest.mark.parametrize("frozen", ["", "model.layers.2", "model.layers.2.self_attn.adaption"])
def test_a_callback_may_freeze_parts(base, tmp_path, frozen):
    class Freeze(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            model.get_base_model().get_submodule(frozen).requires_grad_(state.global_step < state.max_steps)

    trainer = plain_trainer(new_adapter(base, v2_config()), tmp_path, [Freeze()], learning_rate=1e-5)
    assert len(complaints(trainer)) == bool(frozen)


def test_the_advice_does_not_raise_where_warnings_do(base, tmp_path, caplog):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The adapter has hardly moved")
        plain_trainer(new_adapter(base, v2_config()), tmp_path, learning_rate=1e-5).train()
    assert "hardly moved" in caplog.text
