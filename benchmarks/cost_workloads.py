"""The passes that `benchmarks.cost` times. A workload does its work once and returns the seconds that it took."""

import gc
import time
from collections.abc import Callable
from contextlib import nullcontext
from itertools import accumulate
from typing import Any

import torch
import transformers
from torch.profiler import ProfilerActivity, profile

from benchmarks.cost_methods import Case, pretend_trained

Workload = Callable[[], float]
NEW_TOKENS = 24
GREEDY = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 0}


def now() -> float:
    if not torch.cuda.is_initialized():
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def timed(work: Callable[[], object]) -> Workload:
    def workload() -> float:
        start = now()
        work()
        return now() - start

    return workload


def random_ids(model: Any, case: Case) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(3, model.config.vocab_size, (case.batch, case.tokens), generator=generator).to(model.device)


def training(model: Any, case: Case) -> Workload:
    ids, parameters = random_ids(model.train(), case), [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=1e-6, fused=True) if parameters else None  # as Trainer's default

    def step() -> None:
        # As under Trainer's bf16=True. Without it, a GPU would run LoRA's products in fp32, far below its speed.
        with torch.autocast("cuda", torch.bfloat16) if ids.is_cuda and model.dtype == torch.bfloat16 else nullcontext():
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        if optimizer is not None:
            optimizer.step()
            optimizer.zero_grad()

    return timed(step)


def generation(model: Any, case: Case, **options: Any) -> Workload:
    ids = random_ids(model.eval(), case)
    return timed(lambda: model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **GREEDY, **options))


def static_generation(model: Any, case: Case) -> Workload:
    """On a GPU, `generate` then compiles the decoding step."""
    torch._dynamo.config.cache_size_limit = 64  # every method compiles the same forward
    return generation(model, case, cache_implementation="static")


def mixed_generation(model: Any, case: Case) -> Workload:
    """Four adapters, each for two rows."""
    if not hasattr(model, "peft_config"):
        return generation(model, case)
    names = ["default", "second", "third", "fourth"]
    for name in names[1:]:
        model.add_adapter(name, model.peft_config["default"])
        model.set_adapter(name)
        pretend_trained(model)
    return generation(model, case, adapter_names=names * (case.batch // len(names)))


def own_loop(model: Any, case: Case) -> Workload:
    prompt = random_ids(model.eval(), case)

    @torch.no_grad()
    def decode() -> None:
        ids, cache = prompt, None
        for _ in range(NEW_TOKENS):
            output = model(input_ids=ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
            ids, cache = output.logits[:, -1:].argmax(-1), output.past_key_values

    return timed(decode)


def continuous_batching(model: Any, case: Case) -> Workload:
    rows = [row[: case.tokens - index] for index, row in enumerate(random_ids(model.eval(), case).tolist())]
    settings = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(num_blocks=16, block_size=64, max_batch_tokens=256)

    def decode() -> None:
        results = model.generate_batch(rows, settings, continuous_batching_config=batching, progress_bar=False)
        assert [len(result.generated_tokens) for result in results.values()] == [NEW_TOKENS] * len(rows)

    return timed(decode)


DECODING = (generation, mixed_generation, own_loop, continuous_batching)


def peak_memory(workload: Workload, device: torch.device) -> int:
    """The most bytes that tensors made by the workload hold at once, the optimizer's state included."""
    gc.collect()  # or what an earlier workload left could be freed in this one, and be taken off its count
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        workload()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        workload()
    events = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
