"""How a wrapper is called. It takes the intercepted `Call`, and then those of the call's arguments that it needs.

A wrapper names the library function's leading parameters in their order, as far as every release shares them, and any
others as keyword-only. The library's own signature would not do, since another library's wrapper may hide it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Wrapper = Callable[..., object]


@dataclass
class Call:
    original: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    names: tuple[str, ...]  # of the leading arguments

    def __call__(self, **changes: object) -> Any:
        """Runs the library's function. Each argument comes in the position, or under the keyword, that it came with."""
        leading = [changes.pop(name, value) for name, value in zip(self.names, self.args, strict=False)]
        return self.original(*leading, *self.args[len(leading) :], **{**self.kwargs, **changes})


def run_wrapper(wrapper: Wrapper, original: Wrapper, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    code, defaults = wrapper.__code__, wrapper.__defaults__ or ()
    names = code.co_varnames[1 : code.co_argcount]
    given = {
        name: kwargs[name] for name in code.co_varnames[1 : len(names) + 1 + code.co_kwonlyargcount] if name in kwargs
    }
    required = names[: len(names) - len(defaults)]
    if names[:1] == ("cls",) and not (args and isinstance(args[0], type)):  # another library made it a plain function
        names, given["cls"] = names[1:], None
    given.update(zip(names, args, strict=False))
    if not given.keys() >= set(required):  # the library says what is missing
        return original(*args, **kwargs)
    return wrapper(Call(original, args, kwargs, names), **given)
