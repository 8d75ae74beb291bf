"""Checks a call's `adapter_names`, and hands them to everything in the model that goes by them."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from trl_gqa_adapter.attention.reuse import reused
from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.tuner import extra_modules, mixed_batch
from trl_gqa_adapter.tuner.mixed_batch import BASE
from trl_gqa_adapter.tuner.record import Record


@contextmanager
def using_row_names(record: Record, names: object, inputs: Iterable[object]) -> Iterator[None]:
    """`inputs` are a call's ids or embeddings. PEFT passes them on for `generate`, which may then repeat each row."""
    if not isinstance(names, (list, tuple)) or not names:
        raise AdapterError(f"adapter_names must be a list with a name for each row, not {names!r}.")
    if record.decoder.owner.training:
        raise AdapterError("Cannot pass adapter_names while the model is in training mode. Call model.eval() first.")
    adapters = [record.adapter(name) for name in dict.fromkeys(names) if name != BASE]
    wrappers = {wrapper for adapter in adapters for wrapper in adapter.wrappers}
    wrappers |= {wrapper for name in record.active for wrapper in record.adapter(name).wrappers}
    check = RowCheck(len(names))
    if (given := next((each for each in inputs if isinstance(each, Tensor)), None)) is not None:
        check.compare(len(given))
    with ExitStack() as hooks:  # they fire in every thread, and act in this one alone
        if given is None:
            hooks.enter_context(record.decoder.layers[0].register_forward_pre_hook(check))
        for wrapper in wrappers:
            hooks.enter_context(wrapper.register_forward_hook(_by_row, with_kwargs=True))
        with mixed_batch.running(mixed_batch.Batch(tuple(names), {*record.layers.values(), *wrappers, check})):
            yield


class RowCheck:
    def __init__(self, names: int) -> None:
        self.names = names

    def __call__(self, first_layer: nn.Module, args: tuple[Any, ...]) -> None:
        if args and mixed_batch.rows_of(self) is not None:
            self.compare(len(args[0]))

    def compare(self, rows: int) -> None:
        if rows != self.names:
            raise AdapterError(f"adapter_names has {self.names} names, but the batch has {rows} rows.")


def _by_row(wrapper: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: object) -> object:
    """Not through the wrapper's own `forward`, which can ignore the names if the active adapter has no copy in it."""
    if (rows := mixed_batch.rows_of(wrapper)) is None:
        return output
    by_row = args[0].unflatten(0, (len(rows), -1))  # each with its beams
    results: dict[int, Tensor] = {}
    for name in dict.fromkeys(rows):
        own = [index for index, each in enumerate(rows) if each == name]
        module = reused((wrapper, name), extra_modules.module_for, wrapper, [name], {})
        results.update(zip(own, module(by_row[own].flatten(0, 1), *args[1:], **kwargs).chunk(len(own)), strict=True))
    return torch.cat([results[index] for index in range(len(rows))])
