"""The calls that `benchmarks.cost` times against LoRA's: TRL's trainers, and making, loading and exporting."""

import copy
import tempfile
from typing import Any

import datasets
import peft
import transformers
import trl

import trl_gqa_adapter
from benchmarks.cost_methods import Case, twin
from benchmarks.cost_workloads import NEW_TOKENS, Workload, now, random_ids, timed


class StepClock(transformers.TrainerCallback):
    """From the end of the first step, which also starts things up, to the end of the last."""

    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.ends.append(now())


def _steps(method: str, model: Any, case: Case, columns: list[str], extras: dict[str, Any], **options: Any) -> Workload:
    """With TRL's defaults, but for the size of a batch."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = [tokenizer.decode(row[: case.tokens // len(columns)]) for row in random_ids(model, case).tolist()]
    rows = datasets.Dataset.from_dict({name: texts[index:] + texts[:index] for index, name in enumerate(columns)})
    config, base = model.peft_config["default"], model.unload()
    options |= {"use_cpu": base.device.type == "cpu", "report_to": [], "save_strategy": "no", "disable_tqdm": True}

    def workload() -> float:
        with tempfile.TemporaryDirectory() as folder:
            args = getattr(trl, f"{method}Config")(
                folder, max_steps=2, per_device_train_batch_size=case.batch, **options
            )
            inputs = {"train_dataset": rows, "processing_class": tokenizer, "peft_config": copy.deepcopy(config)}
            trainer = getattr(trl, f"{method}Trainer")(twin(base), args=args, **inputs, **extras)
            trainer.pop_callback(transformers.PrinterCallback)
            trainer.add_callback(clock := StepClock())
            trainer.train()
        return clock.ends[-1] - clock.ends[0]

    return workload


def sft_steps(model: Any, case: Case) -> Workload:
    return _steps("SFT", model, case, ["text"], {})


def dpo_steps(model: Any, case: Case) -> Workload:
    return _steps("DPO", model, case, ["prompt", "chosen", "rejected"], {})


def grpo_steps(model: Any, case: Case) -> Workload:
    reward = {"reward_funcs": lambda completions, **_: [float(len(text)) for text in completions]}
    lengths = {"max_completion_length": NEW_TOKENS, "generation_kwargs": {"min_new_tokens": NEW_TOKENS}}
    return _steps("GRPO", model, case, ["prompt"], reward, **lengths)


def _on_a_fresh_base(base: Any, call: Any) -> Workload:
    def workload() -> float:
        fresh = twin(base)
        return timed(lambda: call(fresh))()

    return workload


def creating(model: Any, case: Case) -> Workload:
    config = model.peft_config["default"]
    return _on_a_fresh_base(model.unload(), lambda base: peft.get_peft_model(base, copy.deepcopy(config)))


def loading(model: Any, case: Case) -> Workload:
    folder = tempfile.TemporaryDirectory()  # it lasts as long as the workload
    model.save_pretrained(folder.name)
    return _on_a_fresh_base(model.unload(), lambda base: peft.PeftModel.from_pretrained(base, folder.name))


def exporting(model: Any, case: Case) -> Workload:
    """From the adapter's folder to the model's. LoRA is merged and saved in the usual way."""
    adapter, is_lora = tempfile.TemporaryDirectory(), isinstance(model.peft_config["default"], peft.LoraConfig)
    model.save_pretrained(adapter.name)

    def write() -> None:
        with tempfile.TemporaryDirectory() as folder:
            if not is_lora:
                return trl_gqa_adapter.export(adapter.name, folder)
            peft.AutoPeftModelForCausalLM.from_pretrained(adapter.name).merge_and_unload().save_pretrained(folder)
            transformers.AutoTokenizer.from_pretrained(model.name_or_path).save_pretrained(folder)

    return timed(write)
