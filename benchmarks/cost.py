"""What an adapter costs, as a ratio to the floor: the frozen model for training, and the bare model for decoding.

    python -m benchmarks.cost

All methods share one set of random weights and take turns, in a shuffled order, within each round. A ratio is taken
inside a round, and the table gives the median and the quartiles over the rounds. On a shared machine the ratio
of the fastest rounds is the steadier figure, so it is given too.
"""

import argparse
import platform
import random
import statistics
from collections.abc import Callable
from typing import Any

import peft
import torch
import transformers

from benchmarks.cost_methods import Case, Method, build_base, build_methods
from benchmarks.cost_workloads import Workload, decoding, noise_alone, peak_memory, training


def cpu_cases() -> list[Case]:
    return [
        Case("train", 1, 256, layers=7),
        Case("train_checkpointed", 1, 256, layers=2, checkpointing=True),
        Case("train_100_prompt_tokens", 1, 256, layers=7, adapter_len=100),
        Case("train_10x_tokens", 1, 2560, layers=7, round_share=0.2),
        Case("decode", 1, 256, layers=7, new_tokens=12),
    ]


def gpu_cases() -> list[Case]:
    return [
        Case("train", 4, 512, layers=30),
        Case("train_long", 2, 4096, layers=30, checkpointing=True),
        Case("train_checkpointed", 4, 512, layers=8, checkpointing=True),
        Case("train_100_prompt_tokens", 4, 512, layers=30, adapter_len=100),
        Case("train_10x_tokens", 4, 5120, layers=30, checkpointing=True, round_share=0.2),
        *(
            Case(f"decode_{batch}" + "_compiled" * compiled, batch, 32, layers=30, new_tokens=64, compiled=compiled)
            for batch in (1, 32)
            for compiled in (False, True)
        ),
    ]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], help="default: bfloat16 where it runs natively")
    parser.add_argument("--shape", choices=["cpu", "gpu"], help="whose cases to run; default: the device's")
    parser.add_argument("--cases", nargs="+", help="default: all")
    parser.add_argument("--methods", nargs="+", default=["stock", "lora", "ours"], choices=["stock", "lora", "ours"])
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--width", type=int, help="a narrower model, to try the script out")
    return parser.parse_args()


def interleave(workloads: dict[str, Workload], rounds: int) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = {name: [] for name in workloads}
    for _ in range(rounds):
        for name in random.sample(list(workloads), len(workloads)):
            seconds[name].append(workloads[name]())
    return seconds


def describe(values: list[float], show: Callable[[float], str] = "{:.3f}".format) -> str:
    low, middle, high = statistics.quantiles(values, n=4, method="inclusive")
    return f"{show(middle)} ({show(low)} to {show(high)})"


def measure(base: Any, case: Case, args: argparse.Namespace) -> None:
    methods: dict[str, Method] = build_methods(base, case, ["floor", *args.methods])
    workloads = {name: (decoding if case.new_tokens else training)(method, case) for name, method in methods.items()}
    memory = {name: peak_memory(workload, base.device) for name, workload in workloads.items()}  # and the warm-up
    if case.compiled:
        interleave(workloads, 2)
    if case.name == "train":
        workloads["neftune"] = noise_alone(methods["floor"], case)
    seconds = interleave(workloads, max(2, round(args.rounds * case.round_share)))
    for name, times in seconds.items():
        ratios = [time / floor for time, floor in zip(times, seconds["floor"], strict=True)]
        time = f"{statistics.median(times) * 1000:.0f} ms" if name == "floor" else describe(ratios)
        if name == "neftune":
            time = describe(ratios, "{:.2%}".format) + " of a step"
        peak = f"{memory[name] / 2**20:.1f} MiB, {memory[name] / memory['floor']:.3f}" if name in memory else ""
        print(f"| {case.name} | {name} | {time} | {min(times) / min(seconds['floor']):.3f} | {peak} |", flush=True)


def main() -> None:
    args = parse_arguments()
    transformers.logging.set_verbosity_error()
    on_gpu = args.device != "cpu"
    # Without bf16 instructions, a CPU's bf16 backward pass is some 40 times slower, and would hide every other cost.
    dtype = args.dtype or ("bfloat16" if on_gpu or torch.ops.mkldnn._is_mkldnn_bf16_supported() else "float32")
    shape = args.shape or ("gpu" if on_gpu else "cpu")
    cases = {case.name: case for case in (gpu_cases() if shape == "gpu" else cpu_cases())}
    if unknown := set(args.cases or ()) - set(cases):
        raise SystemExit(f"error: no case is named {sorted(unknown)}. There are {list(cases)}.")
    base = build_base(shape, args.width, args.device, getattr(torch, dtype))
    hardware = torch.cuda.get_device_name() if on_gpu else f"{platform.machine()}, {torch.get_num_threads()} threads"
    versions = ", ".join(f"{library.__name__} {library.__version__}" for library in (torch, transformers, peft))
    print(f"{hardware}, {dtype}, {versions}\n")
    print("| case | method | time over the floor's | fastest over fastest | peak memory above the weights |")
    print("|---|---|---|---|---|")
    for name in args.cases or cases:
        measure(base, cases[name], args)


if __name__ == "__main__":
    main()
