"""Checks a call's `adapter_names`, and hands them to everything in the model that goes by them."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from trl_gqa_adapter.attention.reuse import reused
from trl_gqa_adapter.compat import Args, Kwargs
from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.tuner import extra_modules
from trl_gqa_adapter.tuner.extra_modules import Extra
from trl_gqa_adapter.tuner.record import Record

BASE = "__base__"  # the name for a row without an adapter


@contextmanager
def using_row_names(record: Record, names: object, inputs: Iterable[object]) -> Iterator[None]:
    """`inputs` are a call's ids or embeddings. PEFT passes them on for `generate`, which may then repeat each row."""
    if not isinstance(names, (list, tuple)) or not names:
        raise AdapterError(f"adapter_names must be a list with a name for each row, not {names!r}.")
    if record.decoder.owner.training:
        raise AdapterError("Cannot pass adapter_names while the model is in training mode. Call model.eval() first.")
    adapters = [record.adapter(name) for name in dict.fromkeys(names) if name != BASE]
    extras = {extra for adapter in adapters for extra in adapter.extras}
    extras |= {extra for name in record.active for extra in record.adapter(name).extras}
    rows = (*names,)  # a new object, by which the hooks know this call
    if (given := next((each for each in inputs if isinstance(each, Tensor)), None)) is not None:
        _check_count(rows, len(given))

    # These hooks fire in every thread that uses the model, and act in this one alone.
    def check_first_layer(layer: nn.Module, args: Args) -> None:
        if args and record.row_names.get() is rows:
            _check_count(rows, len(args[0]))

    def run_by_row(extra: Extra, args: Args, kwargs: Kwargs, output: object) -> object:
        return _by_row(extra, rows, args, kwargs) if record.row_names.get() is rows else output

    with ExitStack() as hooks, record.row_names.set_to(rows):
        if given is None:
            hooks.enter_context(record.decoder.layers[0].register_forward_pre_hook(check_first_layer))
        for extra in extras:
            hooks.enter_context(extra.register_forward_hook(run_by_row, with_kwargs=True))
        yield


def _check_count(names: tuple[str, ...], rows: int) -> None:
    if rows != len(names):
        raise AdapterError(f"adapter_names has {len(names)} names, but the batch has {rows} rows.")


def _by_row(extra: Extra, rows: tuple[str, ...], args: Args, kwargs: Kwargs) -> Tensor:
    """Not through the extra's own `forward`, which can ignore the names if the active adapter has no copy in it."""
    by_row = args[0].unflatten(0, (len(rows), -1))  # each with its beams
    results: dict[int, Tensor] = {}
    for name in dict.fromkeys(rows):
        own = [index for index, each in enumerate(rows) if each == name]
        module = reused((extra, name), extra_modules.module_for, extra, [name], {})
        results.update(zip(own, module(by_row[own].flatten(0, 1), *args[1:], **kwargs).chunk(len(own)), strict=True))
    return torch.cat([results[index] for index in range(len(rows))])
