"""NEFTuneCallback."""

import math
import warnings
from numbers import Real
from typing import Literal

import torch
from accelerate.state import AcceleratorState
from transformers import PreTrainedModel, TrainerCallback, TrainerState, TrainingArguments

from trl_gqa_adapter.neftune.noise import EmbeddingNoise, noises_on, remove_builtin_noise
from trl_gqa_adapter.neftune.parallel import measure_for
from trl_gqa_adapter.neftune.run import TrainingRun


class _Default(float):
    """An alpha that the user did not choose."""


DEFAULT_ALPHA = _Default(5.0)
NO_NOISE = (
    "NEFTune added no noise, because a whole step never called the model's input embeddings. Pass input_ids in place "
    "of inputs_embeds, and do not run a compiled model before training starts."
)


class NEFTuneCallback(TrainerCallback):
    """Adds uniform noise within alpha / sqrt(length * width) to the token embeddings, in training passes only.

    Args:
        noise_alpha: The size of the noise, or 0 for none. Left out, it is `neftune_noise_alpha` if that is set.
        scale: "example" takes the length of each example, as the paper's experiments do. "batch" takes the batch's.
    """

    def __init__(self, noise_alpha: float = DEFAULT_ALPHA, scale: Literal["example", "batch"] = "example") -> None:
        check_alpha("noise_alpha", noise_alpha)
        if scale not in ("example", "batch"):
            raise ValueError(f'scale must be "example" or "batch", not {scale!r}.')
        self.noise_alpha, self.scale = noise_alpha, scale
        self._noise: EmbeddingNoise | None = None
        self._replicas = 1
        self._has_seen_a_step = False

    def on_init_end(self, args: TrainingArguments, state: TrainerState, control: object, **kwargs: object) -> None:
        self._alpha(args)

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: object, **kwargs: object) -> None:
        model: PreTrainedModel = kwargs["model"]
        alpha, scale = self._alpha(args), self.scale
        for other in noises_on(model):  # left by a crash, or put there a moment ago by a second callback
            if other is not self._noise and other.is_running() and not other.saw_embeddings:
                alpha = _agree(alpha, other.alpha, "a second NEFTuneCallback")
                scale = "batch" if "batch" in (scale, other.scale) else scale
            other.remove()
        remove_builtin_noise(model)
        parallelism = AcceleratorState._shared_state.get("parallelism_config") or getattr(
            args, "parallelism_config", None
        )
        self._noise = EmbeddingNoise(model, alpha, scale, TrainingRun(state).is_running, measure_for(parallelism))
        self._has_seen_a_step = False
        self._replicas = getattr(model, "_tp_size", None) or 1  # tensor-parallel ranks share their activations
        if args.torch_compile or hasattr(model, "_orig_mod"):
            torch.compiler.reset()  # code that was compiled earlier ignores new hooks
        self.on_step_begin(args, state, control)

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: object, **kwargs: object) -> None:
        if self._noise is not None:
            self._noise.reseed(args.seed, args.process_index // self._replicas, state.global_step)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: object, **kwargs: object) -> None:
        noise, is_first_step = self._noise, not self._has_seen_a_step
        self._has_seen_a_step = True
        if is_first_step and noise is not None and noise.alpha and noise.is_running() and not noise.saw_embeddings:
            if getattr(args, "neftune_noise_alpha", None) is None:
                raise RuntimeError(NO_NOISE)
            warnings.warn(NO_NOISE, stacklevel=2)  # transformers' own NEFTune would train on, so this run must too

    def on_log(self, args: TrainingArguments, state: TrainerState, control: object, **kwargs: object) -> None:
        if self._noise is not None:
            self._noise.report_unknown_lengths()

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: object, **kwargs: object) -> None:
        if self._noise is not None:
            self._noise.report_unknown_lengths()
            self._noise.remove()
            self._noise = None

    def _alpha(self, args: TrainingArguments) -> float:
        argument = getattr(args, "neftune_noise_alpha", None)
        if argument is None:
            return self.noise_alpha
        check_alpha("neftune_noise_alpha", argument)
        return _agree(self.noise_alpha, argument, "neftune_noise_alpha")


def check_alpha(name: str, alpha: object) -> None:
    if isinstance(alpha, bool) or not isinstance(alpha, Real) or not 0 <= float(alpha) < math.inf:
        raise ValueError(f"{name} must be a finite number, 0 or more, not {alpha!r}.")


def _agree(ours: float, theirs: float, source: str) -> float:
    if isinstance(ours, _Default):
        return theirs
    if not isinstance(theirs, _Default) and ours != theirs:
        raise ValueError(f"NEFTuneCallback has noise_alpha={ours}, but {source} has {theirs}. Set only one of them.")
    return ours
