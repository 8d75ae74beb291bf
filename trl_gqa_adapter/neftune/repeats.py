"""Look-ups that are run a second time for their gradients, which are right only if both runs have the same noise."""

from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from trl_gqa_adapter.errors import AdapterError

CACHED_LOSS = (
    "NEFTune cannot be used with a loss that embeds each batch twice, first without gradients, such as "
    "sentence-transformers' cached losses. A pass without gradients gets no noise, so the two passes would differ and "
    "the gradient would be wrong. Turn NEFTune off, or use the loss without its cache."
)


@dataclass
class Draw:
    """All that it takes to make one look-up's noise again."""

    table: nn.Module
    ids: Tensor
    bound: Tensor
    generator_state: Tensor


class Repeats:
    """What one optimizer step has seen."""

    def __init__(self) -> None:
        self.draws: list[Draw] = []
        self._clean_starts: set[Hashable] = set()

    def recomputed(self, table: nn.Module, ids: Tensor) -> Draw:
        """The draw for a look-up that a checkpoint runs again during the backward pass, latest first."""
        alike = [n for n, draw in enumerate(self.draws) if draw.table is table and draw.ids.shape == ids.shape]
        same = [n for n in alike if self.draws[n].ids.data_ptr() == ids.data_ptr()]
        if not same and len(alike) != 1:
            raise AdapterError(CACHED_LOSS)
        return self.draws.pop((same or alike)[-1])

    def note_clean_pass(self, start: "RandomStart") -> None:
        if start.has_moved_on():
            self._clean_starts.add(start.key)

    def check_not_a_rerun(self, ids: Tensor) -> None:
        """A cached loss winds the random stream back for its second pass. A reference pass has no cause to."""
        if self._clean_starts and RandomStart(ids).key in self._clean_starts:
            raise AdapterError(CACHED_LOSS)


class RandomStart:
    """Which ids a pass began with, and where the stream that dropout draws from stood. Both are known on the host."""

    def __init__(self, ids: Tensor) -> None:
        self._device = ids.device
        self.key = ids.data_ptr(), ids.shape, self._stream()

    def has_moved_on(self) -> bool:
        return self._stream() != self.key[-1]

    def _stream(self) -> int:
        state = torch.cuda.get_rng_state(self._device) if self._device.type == "cuda" else torch.get_rng_state()
        return hash(state.numpy().tobytes())


def is_in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_in_reentrant_checkpoint() -> bool:
    """Its first run has gradients off, as under `no_grad`, but forward-mode gradients too."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
