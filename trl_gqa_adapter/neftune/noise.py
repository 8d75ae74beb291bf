"""The hooks that add NEFTune's noise to one model for the length of one training run."""

import random
import threading
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from trl_gqa_adapter.compat import Args, Kwargs, named_arguments, parameter_names
from trl_gqa_adapter.neftune.lengths import example_lengths
from trl_gqa_adapter.neftune.lookups import (
    UNKNOWN,
    Measure,
    ModelCall,
    are_ids,
    are_token_types,
    is_only_padding,
    lengths_of,
)
from trl_gqa_adapter.neftune.repeats import (
    Draw,
    RandomStart,
    Repeats,
    is_in_backward_pass,
    is_in_reentrant_checkpoint,
)
from trl_gqa_adapter.neftune.tables import decoders, input_tables, output_gain

UNKNOWN_LENGTHS = (
    "NEFTune could not trace some embedding look-ups back to a batch's input_ids and attention_mask, so it cannot tell "
    "their examples' lengths. They get transformers' own noise, which is scaled by the look-up's shape."
)


class Hook:
    """A hook that torch.compile does not trace, and that does nothing in a copy or a pickle of the model."""

    def __init__(self, noise: "EmbeddingNoise", action: Callable[..., Any]) -> None:
        self.noise, self.action = noise, action

    @torch.compiler.disable
    def __call__(self, *args: Any) -> Any:
        return self.action(*args)

    def __reduce__(self) -> tuple[object, ...]:
        return partial, (_do_nothing,)


def _do_nothing(*args: object) -> None:
    return None


class Pass(threading.local):
    """This thread's calls in progress."""

    def __init__(self) -> None:
        self.calls: list[ModelCall] = []
        self.tables: list[object] = []  # the input of each, since one table may wrap another
        self.began_with_gradients = False
        self.clean_start: RandomStart | None = None


class EmbeddingNoise:
    def __init__(
        self,
        model: nn.Module,
        alpha: float,
        scale: str,
        is_running: Callable[[], bool],
        measure: Measure = example_lengths,
    ) -> None:
        self.alpha, self.scale, self.is_running, self._measure = alpha, scale, is_running, measure
        self.saw_embeddings = False
        self._has_warned = False
        self._met_unknown: dict[torch.device, Tensor] = {}
        self._pass = Pass()
        self.reseed(0, 0, 0)
        tables, of_targets = input_tables(model), decoders(model)
        self._handles = []
        enter: Callable[..., Any]
        leave: Callable[..., Any]
        # PEFT and TRL call `.forward` on outer models, which skips hooks, so every level reports the batch it sees.
        # A hook is told its module's role, since under DataParallel it is called with a replica.
        for module in model.modules():
            if module in tables:
                enter, leave = self._enter_table, partial(self._leave_table, module is tables[0])
            elif module is model or module in of_targets or isinstance(module, PreTrainedModel):
                enter, leave = partial(self._enter_model, module in of_targets), self._leave_model
            else:
                continue
            self._handles.append(module.register_forward_pre_hook(Hook(self, enter), with_kwargs=True))
            self._handles.append(module.register_forward_hook(Hook(self, leave), always_call=True))

    def remove(self) -> None:
        self.is_running = lambda: False  # compiled code may go on calling a removed hook
        for handle in self._handles:
            handle.remove()

    def reseed(self, seed: int, rank: int, step: int) -> None:
        """The noise is a function of these three, so a resumed run needs no saved state."""
        self._seed = f"{seed} {rank} {step}"
        self._generators: dict[torch.device, torch.Generator] = {}
        self._repeats = Repeats()

    def report_unknown_lengths(self) -> None:
        """This may wait for the device, so it is left until the Trainer does that anyway."""
        flags, self._met_unknown = self._met_unknown, {}
        if any(flags.values()):
            self._warn_once()

    def _warn_once(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(UNKNOWN_LENGTHS, stacklevel=2)

    def _enter_model(self, is_decoder: bool, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        inputs = named_arguments(parameter_names(module.forward) if args else (), args, kwargs)
        if args and "input_ids" not in inputs and are_ids(args[0]):  # under another name, or a hidden signature
            inputs["input_ids"] = args[0]
        if not self._pass.calls:
            self._pass.began_with_gradients = torch.is_grad_enabled()
        config = getattr(module, "config", None)
        is_decoder = is_decoder or any(call.is_decoder for call in self._pass.calls)
        self._pass.calls.append(ModelCall(inputs, config, is_decoder))

    def _leave_model(self, module: nn.Module, args: Args, output: object) -> None:
        del self._pass.calls[-1:]
        if not self._pass.calls and self._pass.clean_start is not None:
            self._repeats.note_clean_pass(self._pass.clean_start)
            self._pass.clean_start = None

    def _enter_table(self, table: nn.Module, args: Args, kwargs: Kwargs) -> None:
        self._pass.tables.append(next(iter((*args, *kwargs.values())), None))

    def _leave_table(self, is_main: bool, table: nn.Module, args: Args, embeddings: object) -> Tensor | None:
        ids = self._pass.tables.pop() if self._pass.tables else None
        if self._pass.tables or not isinstance(embeddings, Tensor) or not isinstance(ids, Tensor):
            return None
        if not are_ids(ids) and not is_main:  # the patches of a vision tower inside a text model
            return None
        self.saw_embeddings = True
        if not (self.alpha and table.training and embeddings.numel() and self.is_running()):
            return None
        if self.scale == "example" and are_token_types(ids, self._pass.calls):
            return None
        draw = self._draw_for(table, ids, embeddings)
        if draw is None:
            return None
        generator = torch.Generator(embeddings.device).set_state(draw.generator_state)
        noise = torch.empty(embeddings.shape, dtype=torch.float32, device=embeddings.device)
        noise.uniform_(-1, 1, generator=generator).mul_(draw.bound)
        if not is_in_backward_pass():
            self._generators[embeddings.device] = generator
        return (embeddings + noise).to(embeddings.dtype)

    def _draw_for(self, table: nn.Module, ids: Tensor, embeddings: Tensor) -> Draw | None:
        """None in a pass that no gradient will come from."""
        calls = self._pass.calls
        will_be_recomputed = bool(calls) and self._pass.began_with_gradients and is_in_reentrant_checkpoint()
        if not torch.is_grad_enabled() and not will_be_recomputed:
            if calls and self._pass.clean_start is None:
                self._pass.clean_start = RandomStart(ids)
            return None
        if is_in_backward_pass():
            return self._repeats.recomputed(table, ids)
        self._repeats.check_not_a_rerun(ids)
        draw = Draw(table, ids, self._bound(table, ids, embeddings), self._generator(embeddings.device).get_state())
        self._repeats.draws.append(draw)
        return draw

    def _bound(self, table: nn.Module, ids: Tensor, embeddings: Tensor) -> Tensor:
        """For each token, the largest noise that it may get."""
        stock = self.alpha / (embeddings.shape[1:3] if embeddings.dim() > 2 else embeddings.shape).numel() ** 0.5
        if not are_ids(ids) or embeddings.shape[:-1] != ids.shape:
            if self.scale == "example":
                self._warn_once()
            return torch.tensor(stock)
        lengths, are_all_known = lengths_of(ids.to(embeddings.device), self._pass.calls, self._measure)
        if self.scale == "batch":
            return ((lengths != 0) * stock)[..., None]
        bound = (lengths > 0) * self.alpha * (lengths.clamp(min=1) * float(embeddings.shape[-1])).rsqrt()
        bound = bound[..., None] * output_gain(table)  # the noise is defined against the table's rows
        if are_all_known:
            return bound
        is_unknown = lengths == UNKNOWN
        is_news = is_unknown.any() & ~is_only_padding(ids, self._pass.calls).to(lengths.device)
        self._met_unknown[lengths.device] = is_news | self._met_unknown.get(lengths.device, False)
        return torch.where(is_unknown[..., None], stock, bound)

    def _generator(self, device: torch.device) -> torch.Generator:
        if device not in self._generators:
            seed = random.Random(f"{self._seed} {device.index}").getrandbits(63)
            self._generators[device] = torch.Generator(device).manual_seed(seed)
        return self._generators[device]


def noises_on(model: nn.Module) -> set[EmbeddingNoise]:
    hooks = (hook for module in model.modules() for hook in module._forward_hooks.values())
    return {hook.noise for hook in hooks if isinstance(hook, Hook)}


def remove_builtin_noise(model: nn.Module) -> None:
    for module in model.modules():
        for key, hook in list(module._forward_hooks.items()):
            if getattr(hook, "__name__", None) == "neftune_post_forward_hook":
                del module._forward_hooks[key]
