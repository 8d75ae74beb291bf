"""Tells whether a `Trainer.train` call is still going. A callback hears nothing when one ends in an exception."""

import sys
import threading
import traceback
import weakref
from collections.abc import Iterator

from transformers import Trainer


class TrainingRun:
    """The `Trainer.train` call that is in progress now. Under a loop of the user's own, it never ends by itself.

    It is known by its `TrainerState`, which each call makes anew. Nothing of the run is kept alive.
    """

    def __init__(self, state: object) -> None:
        self._thread, self._state = threading.get_ident(), weakref.ref(state)
        self._is_in_a_trainer = any(each is state for each in self._states_in_training())

    def is_running(self) -> bool:
        return not self._is_in_a_trainer or any(each is self._state() for each in self._states_in_training())

    def _states_in_training(self) -> Iterator[object]:
        """Another thread may be asking, as DataParallel's replicas and a GPU's backward pass do."""
        innermost = sys._current_frames().get(self._thread)
        for frame, _ in traceback.walk_stack(innermost) if innermost else ():
            if frame.f_code.co_name == "train" and isinstance(trainer := frame.f_locals.get("self"), Trainer):
                yield trainer.state
