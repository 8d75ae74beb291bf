"""Trains and scores one model for `benchmarks.learning`."""

import itertools
import random
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from benchmarks.learning_tasks import Example

TOKENS_IN_A_SCORING_PASS = 320


def answer_scores(model: Any, examples: list[Example]) -> tuple[Tensor, Tensor]:
    """Each answer token's loss, and whether it is the likeliest. The examples share one row, so nothing is padded."""
    ids = torch.tensor([token for q, a in examples for token in q + a], device=model.device)
    positions = torch.cat([torch.arange(len(q + a)) for q, a in examples]).to(model.device)
    is_answer = torch.tensor([i >= len(q) for q, a in examples for i in range(len(q + a))], device=model.device)
    targets = is_answer.nonzero()[:, 0]
    with torch.autocast(model.device.type, torch.bfloat16, enabled=model.dtype == torch.bfloat16):
        output = model(input_ids=ids[None], position_ids=positions[None], logits_to_keep=targets - 1, use_cache=False)
    logits = output.logits[0].float()
    losses = torch.nn.functional.cross_entropy(logits, ids[targets], reduction="none")
    return losses, logits.detach().gather(1, ids[targets, None])[:, 0] >= logits.detach().amax(1)


def _passes(examples: list[Example]) -> Iterator[list[Example]]:
    size = max(1, TOKENS_IN_A_SCORING_PASS * len(examples) // sum(len(q + a) for q, a in examples))
    return (examples[start : start + size] for start in range(0, len(examples), size))


@torch.no_grad()
def score(model: Any, examples: list[Example]) -> tuple[float, float]:
    """The mean loss of an answer token, and the share of answers that greedy decoding would give exactly."""
    model.eval()
    losses, is_likeliest = map(torch.cat, zip(*(answer_scores(model, rows) for rows in _passes(examples)), strict=True))
    exact = sum(bool(answer.all()) for answer in is_likeliest.split([len(a) for _, a in examples]))
    return losses.mean().item(), exact / len(examples)


def train(
    model: Any, examples: list[Example], rate: float, seed: int, steps: int, batch_size: int
) -> tuple[list[float], float]:
    """Trainer's default recipe: AdamW, no weight decay, linear decay, clipping at 1. Returns the losses and seconds."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=rate, weight_decay=0.0, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
    stream = itertools.cycle(random.Random(seed).sample(examples, len(examples)))
    clock = time.perf_counter if model.device.type == "cuda" else time.process_time
    losses, start = [], clock()
    model.train()
    for _ in range(steps):
        loss = answer_scores(model, list(itertools.islice(stream, batch_size)))[0].mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(round(loss.item(), 4))
    return losses, clock() - start
