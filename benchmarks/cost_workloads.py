"""What `benchmarks.cost` runs. A workload does its work once and returns the seconds that it took."""

import time
from collections.abc import Callable
from itertools import accumulate, pairwise
from statistics import median

import torch
from torch.profiler import ProfilerActivity, profile
from transformers import LogitsProcessor

from benchmarks.cost_methods import Case, Method
from trl_gqa_adapter.neftune.noise import EmbeddingNoise

Workload = Callable[[], float]


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def random_ids(method: Method, case: Case) -> torch.Tensor:
    return torch.randint(3, method.model.config.vocab_size, (case.batch, case.tokens), device=method.model.device)


def training(method: Method, case: Case) -> Workload:
    model, ids = method.model.train(), random_ids(method, case)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=1e-6) if parameters else None

    def step() -> float:
        method.activate()
        start = now()
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        if optimizer is not None:
            optimizer.step()
            optimizer.zero_grad()
        return now() - start

    return step


class TokenClock(LogitsProcessor):
    def __init__(self) -> None:
        self.times: list[float] = []

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self.times.append(now())
        return scores


def decoding(method: Method, case: Case) -> Workload:
    """The median seconds for a token after the first."""
    model, ids = method.model.eval(), random_ids(method, case)
    options = {"min_new_tokens": case.new_tokens, "max_new_tokens": case.new_tokens, "do_sample": False}
    if case.compiled:
        options["cache_implementation"] = "static"  # on a GPU, generate() then compiles the decoding step
        torch._dynamo.config.cache_size_limit = 64  # every method compiles the same forward

    def generate() -> float:
        method.activate()
        clock = TokenClock()
        model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), logits_processor=[clock], **options)
        return median(after - before for before, after in pairwise(clock.times))

    return generate


def noise_alone(method: Method, case: Case) -> Workload:
    """The embedding lookup with NEFTune on. It is far too small to show as a difference between two whole steps."""
    ids = random_ids(method, case)

    def look_up() -> float:
        noise = EmbeddingNoise(method.model, 5.0, "example", lambda: True)
        start = now()
        method.model.get_input_embeddings()(ids)
        seconds = now() - start
        noise.remove()
        return seconds

    return look_up


def peak_memory(workload: Workload, device: torch.device) -> int:
    """The most bytes that tensors made by the workload hold at once, the optimizer's state included."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        workload()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        workload()
    events = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
