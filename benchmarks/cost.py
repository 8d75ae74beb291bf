"""What an adapter costs, as a ratio to the floor: the frozen model for training, and the bare model for decoding.

    python -m benchmarks.cost

All methods share one set of weights and take turns, in a shuffled order, within each round. A ratio is taken inside a
round, and the table gives the median over the rounds, with a 90% confidence interval. Without a GPU, the clock is the
CPU time of one thread, and a turn at decoding is one token. A call that has no floor, such as loading an adapter, is
compared with LoRA.
"""

import argparse
import platform
import random
import statistics
from typing import Any

import datasets
import peft
import torch
import transformers

import trl_gqa_adapter
from benchmarks import cost_calls, cost_workloads
from benchmarks.cost_methods import METHODS, Case, build_methods, load_base
from benchmarks.cost_turns import call_by_call, token_by_token
from benchmarks.cost_workloads import peak_memory

SERVED = ("lora", "llama_adapter", "v2", "exported")
PROMPT = ("lora", "llama_adapter")
CASES = {
    "train": Case(cost_workloads.training, 1, 256),
    "train_checkpointed": Case(cost_workloads.training, 1, 256, checkpointing=True),
    "train_100_prompt_tokens": Case(cost_workloads.training, 1, 256, ("llama_adapter",), adapter_len=100),
    "train_top_quarter": Case(cost_workloads.training, 1, 256, PROMPT, checkpointing=True, share_of_layers=0.25),
    "train_short": Case(cost_workloads.training, 2, 24),
    "train_long": Case(cost_workloads.training, 3, 700, round_share=0.25),
    "train_large": Case(cost_workloads.training, 4, 2048, checkpointing=True, needs_gpu=True, round_share=0.25),
    "train_wide": Case(cost_workloads.training, 1, 256, model="wide"),
    "generate": Case(cost_workloads.generation, 1, 32, SERVED),
    "generate_16_rows": Case(cost_workloads.generation, 16, 32, SERVED, round_share=0.5),
    "generate_compiled": Case(cost_workloads.static_generation, 1, 32, SERVED, needs_gpu=True),
    "own_loop": Case(cost_workloads.own_loop, 1, 32, SERVED),
    "own_loop_probed": Case(cost_workloads.own_loop, 1, 32, SERVED, model="probed"),
    "mixed_adapters": Case(cost_workloads.mixed_generation, 8, 32, round_share=0.5),
    "generate_batch": Case(cost_workloads.continuous_batching, 8, 32, SERVED, round_share=0.25),
    "sft_trainer": Case(cost_calls.sft_steps, 8, 64, has_floor=False, round_share=0.25),
    "dpo_trainer": Case(cost_calls.dpo_steps, 4, 48, has_floor=False, round_share=0.25),
    "grpo_trainer": Case(cost_calls.grpo_steps, 8, 16, has_floor=False, round_share=0.25),
    "create_at_7b_width": Case(cost_calls.creating, model="7b_wide", has_floor=False, round_share=0.25),
    "load": Case(cost_calls.loading, has_floor=False, round_share=0.5),
    "export": Case(cost_calls.exporting, has_floor=False, round_share=0.25),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="or 7b, for random weights")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], help="default: bfloat16 where it runs natively")
    parser.add_argument("--cases", nargs="+", choices=CASES, metavar="CASE", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--rounds", type=int, default=20)
    return parser.parse_args()


def describe(ratios: list[float]) -> str:
    """The interval is the bootstrap's, since a busy machine gives the ratios long tails."""
    medians = [statistics.median(random.choices(ratios, k=len(ratios))) for _ in range(2000)]
    low, *_, high = statistics.quantiles(medians, n=20)
    return f"{statistics.median(ratios):.3f} ({low:.2f} to {high:.2f})"


def measure(name: str, base: Any, args: argparse.Namespace) -> None:
    case = CASES[name]
    methods = build_methods(base, case, [each for each in case.methods if each in args.methods or not case.has_floor])
    workloads = {key: case.workload(method.model, case) for key, method in methods.items()}
    call_by_call(workloads, 1)  # the warm-up
    is_training = case.workload is cost_workloads.training
    memory = {key: peak_memory(workload, base.device) for key, workload in workloads.items() if is_training}
    rounds = max(2, round(args.rounds * case.round_share))
    if case.workload in cost_workloads.DECODING and base.device.type == "cpu":
        seconds = token_by_token(workloads, {key: method.model for key, method in methods.items()}, rounds)
    else:
        seconds = call_by_call(workloads, rounds)
    for key, method in methods.items():
        if method.compared_with is not None:
            floor = seconds[method.compared_with]
            ratios = [time / other for time, other in zip(seconds[key], floor, strict=True)]
            peak = f"{memory[key] / memory[method.compared_with]:.2f}" if memory else ""
            against = f"{method.compared_with}, {statistics.median(floor) * 1000:.0f} ms"
            print(f"| {name} | {key} | {describe(ratios)} | {peak} | {against} |", flush=True)


def main() -> None:
    args = parse_arguments()
    trl_gqa_adapter.patch()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    on_gpu = args.device != "cpu"
    # Without bf16 instructions, a CPU's bf16 backward pass is some 40 times slower, and would hide every other cost.
    dtype = args.dtype or ("bfloat16" if on_gpu or torch.cpu._is_avx512_bf16_supported() else "float32")
    torch.set_num_threads(1)
    hardware = torch.cuda.get_device_name() if on_gpu else f"{platform.machine()}, one thread"
    versions = ", ".join(f"{library.__name__} {library.__version__}" for library in (torch, transformers, peft))
    print(f"{hardware}, {dtype}, {versions}\n")
    print("| Case | Method | Time | Peak memory above the weights | As a ratio to |\n|---|---|---|---|---|")
    for name in args.cases or [name for name, case in CASES.items() if on_gpu or not case.needs_gpu]:
        measure(name, load_base(CASES[name].model or args.model, args.device, getattr(torch, dtype)), args)


if __name__ == "__main__":
    main()
