"""Answers some prompts with `vllm.LLM`, as a user's script would: it does not import this package."""

import json
import sys
from pathlib import Path

import vllm
from safetensors.torch import load_file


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


def prompt_addresses(worker):
    return [buffer.data_ptr() for name, buffer in worker.get_model().named_buffers() if ".prompts." in name]


def load_one_by_one(worker, folder):
    """As vLLM's weight transfer does."""
    from vllm.model_executor.model_loader import reload

    reload.initialize_layerwise_reload(model := worker.get_model())
    for file in Path(folder).glob("*.safetensors"):
        for pair in load_file(file).items():
            model.load_weights([pair])
    reload.finalize_layerwise_reload(model, worker.model_config)


def update(engine, way, folder):
    """Returns whether the prompts have kept their storage."""
    before = engine.collective_rpc(prompt_addresses)
    if way == "reload":
        engine.collective_rpc("reload_weights", kwargs={"weights_path": folder})
    else:
        engine.collective_rpc(load_one_by_one, args=(folder,))
    return bool(before[0]) and before == engine.collective_rpc(prompt_addresses)


if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1]).read_text())
    if job["before"]:
        __import__(job["before"])
    engine = vllm.LLM(**job["options"])
    kept_storage = job["update"] and update(engine, *job["update"])
    rounds = [answers(engine, job["prompts"]) for _ in range(2)]
    packages = engine.collective_rpc(describe_worker)[0] + sorted({"peft", "trl"} & sys.modules.keys())
    Path(sys.argv[1]).write_text(json.dumps({"rounds": rounds, "packages": packages, "kept_storage": kept_storage}))
