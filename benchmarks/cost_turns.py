"""How the methods take turns, so that a busy machine slows them alike."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.cost_workloads import Workload, now
from trl_gqa_adapter.attention.known_code import KNOWN_LIBRARIES

Seconds = dict[str, list[float]]  # for each method, one figure a round


def call_by_call(workloads: dict[str, Workload], rounds: int) -> Seconds:
    seconds: Seconds = {name: [] for name in workloads}
    for _ in range(rounds):
        for name in random.sample(list(workloads), len(workloads)):
            seconds[name].append(workloads[name]())
    return seconds


def token_by_token(workloads: dict[str, Workload], models: dict[str, Any], rounds: int) -> Seconds:
    """Decoding waits on memory, whose speed on a shared machine changes within one call."""
    calls = {name: PausingCall(workload, models[name]) for name, workload in workloads.items()}
    seconds: Seconds = {name: [0.0] * (rounds + 1) for name in calls}
    for index in range(rounds + 1):
        for call in calls.values():
            call.start()
        while running := [name for name, call in calls.items() if not call.is_over()]:
            for name in random.sample(running, len(running)):
                seconds[name][index] += calls[name].take_turn()
        for call in calls.values():  # not sooner: a thread that is left paused would keep Python from exiting
            call.raise_if_it_failed()
    return {name: times[1:] for name, times in seconds.items()}  # the first round warms each thread up


class PausingCall:
    """A workload in a thread of its own, which runs only during its turn. A turn ends with the next logits."""

    def __init__(self, workload: Workload, model: Any) -> None:
        self._workload, self._thread = workload, ThreadPoolExecutor(1)
        self._may_run, self._has_stopped = threading.Semaphore(0), threading.Semaphore(0)
        KNOWN_LIBRARIES.add("benchmarks")  # the hook only waits, and `generate` must take its usual way
        model.get_output_embeddings().register_forward_hook(self._pause)

    def start(self) -> None:
        self._call = self._thread.submit(self._run)
        self._call.add_done_callback(lambda _: self._has_stopped.release())

    def take_turn(self) -> float:
        start = now()
        self._may_run.release()
        self._has_stopped.acquire()
        return now() - start

    def is_over(self) -> bool:
        return self._call.done()

    def raise_if_it_failed(self) -> None:
        self._call.result()

    def _run(self) -> None:
        self._may_run.acquire()
        self._workload()

    def _pause(self, *_: object) -> None:
        self._has_stopped.release()
        self._may_run.acquire()
