"""vLLM's throughput with an exported adapter, and with an unmerged rank-16 LoRA, as ratios to the bare base's.

    python -m benchmarks.serving

Each model has an engine of its own, and they take turns within each round.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import peft
import torch

import trl_gqa_adapter
from benchmarks.cost import describe, interleave
from benchmarks.cost_methods import Case, adapter_config, load_base, pretend_trained, twin
from benchmarks.cost_workloads import Workload

PROMPT_TOKENS, NEW_TOKENS = 64, 32


def answering(engine: Any, rows: int, vocabulary: int, **options: Any) -> Workload:
    import vllm

    sampling = vllm.SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)

    def workload() -> float:
        prompts = [{"prompt_token_ids": ids} for ids in torch.randint(3, vocabulary, (rows, PROMPT_TOKENS)).tolist()]
        start = time.perf_counter()
        engine.generate(prompts, sampling, use_tqdm=False, **options)
        return time.perf_counter() - start

    return workload


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--eager", action="store_true", help="do not compile the model")
    args = parser.parse_args()
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    import vllm
    from vllm.lora.request import LoRARequest

    trl_gqa_adapter.patch()
    base = load_base(args.model, "cpu", torch.bfloat16)
    with tempfile.TemporaryDirectory() as scratch:
        lora, v2 = (
            pretend_trained(peft.get_peft_model(twin(base), adapter_config(name, 0, Case(answering))))
            for name in ("lora", "v2")
        )
        lora.save_pretrained(lora_folder := str(Path(scratch, "lora")))
        trl_gqa_adapter.export(v2, exported := str(Path(scratch, "v2")))
        options = {"max_model_len": 256, "max_num_seqs": max(args.rows), "enforce_eager": args.eager}
        options["gpu_memory_utilization"] = 0.25  # the three engines share the device
        engines = {
            "bare": (vllm.LLM(args.model, **options), {}),
            "exported": (vllm.LLM(exported, **options), {}),
            "lora": (
                vllm.LLM(args.model, enable_lora=True, max_lora_rank=16, **options),
                {"lora_request": LoRARequest("lora", 1, lora_folder)},
            ),
        }
        print(f"vLLM {vllm.__version__}\n\n| Rows | Model | Throughput | The bare base's |\n|---|---|---|---|")
        for rows in args.rows:
            workloads = {
                name: answering(each, rows, base.config.vocab_size, **extra) for name, (each, extra) in engines.items()
            }
            interleave(workloads, 1)
            seconds = interleave(workloads, args.rounds)
            for name in ("exported", "lora"):
                ratios = [bare / own for bare, own in zip(seconds["bare"], seconds[name], strict=True)]
                rate = rows * NEW_TOKENS * args.rounds / sum(seconds["bare"])
                print(f"| {rows} | {name} | {describe(ratios)} | {rate:.0f} tokens a second |", flush=True)


if __name__ == "__main__":
    main()
