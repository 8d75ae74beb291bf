"""How well our adapters learn a task, against rank-16 LoRA on all linear layers, at each learning rate.

    python -m benchmarks.learning --task gsm8k --data openai/gsm8k --data_config main

Each finished run is appended to OUTPUT.jsonl and is not run again, so the command can be stopped and restarted. The
table and OUTPUT.png cover every run in that file that has today's defaults. Without --task, it only makes those.
"""

import argparse
import copy
import dataclasses
import itertools
import json
import sys
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import trl_gqa_adapter
from benchmarks.learning_report import Run, draw_losses, print_tables
from benchmarks.learning_run import score, train
from benchmarks.learning_tasks import TASKS, load_splits, unrelated_text
from examples.data_loading import DataError
from trl_gqa_adapter import LlamaAdapterConfig, LlamaAdapterV2Config

METHODS = {
    "lora_r16": (peft.LoraConfig, {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}),
    "lora_r1": (peft.LoraConfig, {"r": 1, "lora_alpha": 32, "target_modules": "all-linear"}),
    "v2": (LlamaAdapterV2Config, {}),
    "v2_no_prompts": (LlamaAdapterV2Config, {"adapter_layers": 0}),
    "llama_adapter": (LlamaAdapterConfig, {}),
}
RATES = [2e-4, 5e-4, 1e-3, 2e-3, 4e-3, 8e-3]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--task", choices=TASKS)
    parser.add_argument("--data", help="the task's rows: a hub name, or a JSON, JSONL, CSV or Parquet file")
    parser.add_argument("--data_config")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["v2", "lora_r16", "lora_r1"])
    parser.add_argument("--rates", nargs="+", type=float, default=RATES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--output", default="benchmarks/results/learning", help="writes OUTPUT.jsonl and OUTPUT.png")
    args = parser.parse_args()
    if bool(args.task) != bool(args.data):
        parser.error("--task and --data go together")
    return args


def options_of(method: str) -> dict[str, Any]:
    """All that decides how it learns, so that a run with other defaults is not taken for today's."""
    config_class, options = METHODS[method]
    inherited = {field.name for field in dataclasses.fields(peft.PeftConfig)}
    own = () if config_class is peft.LoraConfig else dataclasses.fields(config_class)
    defaults = {field.name: field.default for field in own if field.name not in inherited}
    return {name: value for name, value in (defaults | options).items() if value is not None}


def finished_runs(log: Path) -> list[Run]:
    runs = map(json.loads, log.read_text(encoding="utf-8").splitlines() if log.exists() else [])
    return [run for run in runs if run["method"] in METHODS and run["options"] == options_of(run["method"])]


def run_all(args: argparse.Namespace, log: Path) -> None:
    task, tokenizer = TASKS[args.task], AutoTokenizer.from_pretrained(args.model)
    splits, unrelated = load_splits(task, args.data, args.data_config, tokenizer), unrelated_text(tokenizer)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    has_bf16 = torch.cuda.is_bf16_supported() if device == "cuda" else torch.cpu._is_avx512_bf16_supported()
    dtype = torch.bfloat16 if has_bf16 else torch.float32
    base: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype, device_map=device)
    base_loss = score(base, unrelated)[0]
    for seed, rate, method in itertools.product(args.seeds, args.rates, args.methods):
        run = {
            "model": args.model,
            "task": args.task,
            "steps": args.steps,
            "method": method,
            "rate": rate,
            "seed": seed,
        }
        if any(run.items() <= earlier.items() for earlier in finished_runs(log)):
            continue
        torch.manual_seed(seed)
        config_class, options = METHODS[method]
        model = peft.get_peft_model(copy.deepcopy(base), config_class(**options, task_type="CAUSAL_LM"))
        curve, run["seconds"] = train(model, splits["train"], rate, seed, args.steps, task.batch_size)
        run["validation"] = score(model, splits["validation"])[0]
        run["test"], exact_match = score(model, splits["test"])
        run["exact_match"] = exact_match if task.has_one_right_answer else None
        run["forgetting"] = score(model, unrelated)[0] - base_loss
        run["parameters"] = model.get_nb_trainable_parameters()[0]
        print(run, file=sys.stderr, flush=True)
        with log.open("a", encoding="utf-8") as file:
            print(json.dumps({**run, "dtype": str(dtype), "options": options_of(method), "curve": curve}), file=file)


def main() -> None:
    args = parse_arguments()
    trl_gqa_adapter.patch()
    log = Path(args.output + ".jsonl")
    log.parent.mkdir(parents=True, exist_ok=True)
    try:
        if args.task:
            run_all(args, log)
    except DataError as error:
        sys.exit(f"error: {error}")
    if not (runs := finished_runs(log)):
        sys.exit(f"error: {log} holds no runs with today's defaults. Pass --task and --data.")
    print_tables(runs)
    draw_losses(runs, args.output + ".png")


if __name__ == "__main__":
    main()
