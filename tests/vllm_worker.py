"""Answers some prompts with `vllm.LLM`, as a user's script would: it does not import this package."""

import json
import sys
from pathlib import Path

import vllm


def answers(engine, prompts):
    sampling = vllm.SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0, detokenize=False)
    results = engine.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False)
    return [
        {
            "tokens": list(answer.token_ids),
            "logprobs": [step[token].logprob for token, step in zip(answer.token_ids, answer.logprobs, strict=True)],
            "cached": result.num_cached_tokens,
        }
        for result in results
        for answer in result.outputs
    ]


def describe_worker(worker):
    classes = {type(module).__module__ for module in worker.get_model().modules()}
    return sorted({name.partition(".")[0] for name in classes} | {"peft", "trl"} & sys.modules.keys())


if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1]).read_text())
    if job["before"]:
        __import__(job["before"])
    engine = vllm.LLM(**job["options"])
    rounds = [answers(engine, job["prompts"]) for _ in range(2)]
    packages = engine.collective_rpc(describe_worker)[0] + sorted({"peft", "trl"} & sys.modules.keys())
    Path(sys.argv[1]).write_text(json.dumps({"rounds": rounds, "packages": packages}))
