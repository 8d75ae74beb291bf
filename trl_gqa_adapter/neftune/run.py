"""Tells whether a `Trainer.train` call is still going. A callback hears nothing when one ends in an exception."""

import sys
import traceback

from transformers import Trainer


class TrainingRun:
    """The `Trainer.train` call that is on the stack now. Under a loop of the user's own, it never ends by itself."""

    def __init__(self) -> None:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "train")
        self._frame = next((frame for frame in frames if isinstance(frame.f_locals.get("self"), Trainer)), None)

    def is_running(self) -> bool:
        if self._frame is None:
            return True
        try:
            self._frame.clear()
        except RuntimeError:  # Python's one way to say that a frame is executing: it refuses to clear it
            return True
        return False
