"""The hooks that add NEFTune's noise to one model for the length of one training run."""

import inspect
import random
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from trl_gqa_adapter.neftune.lengths import example_lengths


class ModelCall:
    def __init__(self, inputs: dict[str, Any]) -> None:
        self.inputs = inputs
        self.has_noise = False  # GPT-2 looks its token types up in the same table


class Hook:
    """A hook that torch.compile does not trace, and that does nothing in a copy or a pickle of the model."""

    def __init__(self, noise: "EmbeddingNoise", action: Callable[..., Any]) -> None:
        self.noise, self.action = noise, action

    @torch.compiler.disable
    def __call__(self, *args: Any) -> Any:
        return self.action(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (_do_nothing,)


def _do_nothing(*args: Any) -> None:
    return None


class EmbeddingNoise:
    def __init__(self, model: nn.Module, alpha: float, scale: str, is_running: Callable[[], bool]) -> None:
        self.alpha, self.scale, self.is_running = alpha, scale, is_running
        self.saw_embeddings = False
        self._seed = ""
        self._generators: dict[torch.device, torch.Generator] = {}
        self._thread = threading.local()
        self._handles = [table.register_forward_hook(Hook(self, self._add_noise)) for table in input_tables(model)]
        # PEFT and TRL call `.forward` on outer models, which skips hooks, so every level reports the batch it sees.
        for module in model.modules():
            if module is model or isinstance(module, PreTrainedModel):
                self._handles.append(module.register_forward_pre_hook(Hook(self, self._enter), with_kwargs=True))
                self._handles.append(module.register_forward_hook(Hook(self, self._leave), always_call=True))

    def remove(self) -> None:
        self.is_running = lambda: False  # compiled code may go on calling a removed hook
        for handle in self._handles:
            handle.remove()

    def reseed(self, seed: int, rank: int, step: int) -> None:
        """The noise is a function of these three, so a resumed run needs no saved state."""
        self._seed = f"{seed} {rank} {step}"
        self._generators = {}

    def _calls(self) -> list[ModelCall]:
        calls: list[ModelCall] = vars(self._thread).setdefault("calls", [])
        return calls

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        names = inspect.signature(module.forward).parameters if len(args) > 1 else ()
        self._calls().append(ModelCall({**dict(zip(names, args, strict=False)), **kwargs}))

    def _leave(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        del self._calls()[-1:]

    def _add_noise(self, table: nn.Module, args: tuple[Any, ...], embeddings: Tensor) -> Tensor | None:
        self.saw_embeddings = True
        call = (self._calls() or [ModelCall({})])[-1]
        is_training = table.training and torch.is_grad_enabled() and self.is_running()
        if not is_training or not self.alpha or call.has_noise or embeddings.dim() < 2:
            return None
        call.has_noise = True
        *_, tokens, width = embeddings.shape
        device = embeddings.device
        lengths = example_lengths(call.inputs, embeddings.shape[:-2].numel(), tokens, device)
        if self.scale == "batch":
            lengths = (lengths > 0) * tokens
        bound = (lengths > 0) * self.alpha * (lengths.clamp(min=1) * float(width)).rsqrt()
        # Gemma's table multiplies its rows on the way out. The noise is defined against the rows, so it follows.
        gain: Any = next((part.embed_scale for part in table.modules() if hasattr(part, "embed_scale")), 1.0)
        noise = torch.empty(embeddings.shape, dtype=torch.float32, device=device)
        noise.uniform_(-1, 1, generator=self._generator(device)).mul_(bound.view(*embeddings.shape[:-1], 1) * gain)
        return (embeddings + noise).to(embeddings.dtype)

    def _generator(self, device: torch.device) -> torch.Generator:
        if device not in self._generators:
            seed = random.Random(f"{self._seed} {device.index}").getrandbits(63)
            self._generators[device] = torch.Generator(device).manual_seed(seed)
        return self._generators[device]


def input_tables(model: nn.Module) -> list[nn.Module]:
    """The input embeddings, and the tied copies that an encoder-decoder calls in their place."""
    owner: Any = next((module for module in model.modules() if hasattr(module, "get_input_embeddings")), None)
    table = None if owner is None else owner.get_input_embeddings()
    if not isinstance(table, nn.Module):
        raise ValueError(f"NEFTune needs a model with get_input_embeddings(), and {type(model).__name__} has none.")
    parts, weights = set(table.modules()), {id(weight) for weight in table.parameters()}
    tied = [m for m in model.modules() if isinstance(m, nn.Embedding) and m not in parts and id(m.weight) in weights]
    return [table, *tied]


def noises_on(model: nn.Module) -> set[EmbeddingNoise]:
    hooks = (hook for module in model.modules() for hook in module._forward_hooks.values())
    return {hook.noise for hook in hooks if isinstance(hook, Hook)}


def remove_builtin_noise(model: nn.Module) -> None:
    for module in model.modules():
        for key, hook in list(module._forward_hooks.items()):
            if getattr(hook, "__name__", None) == "neftune_post_forward_hook":
                del module._forward_hooks[key]
