"""Operations that an exporter may trace as its target's own."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

_swaps: contextvars.ContextVar[Mapping[Callable, Callable]] = contextvars.ContextVar("swaps")


def swappable[Function: Callable[..., Any]](function: Function) -> Function:
    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        return _swaps.get({}).get(call, function)(*arguments, **options)

    return cast(Function, call)


@contextlib.contextmanager
def swapped(swaps: Mapping[Callable, Callable]) -> Iterator[None]:
    token = _swaps.set(swaps)
    try:
        yield
    finally:
        _swaps.reset(token)
