"""Noticing SIGTERM, so that every process stops after the same step."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

from jax.experimental import multihost_utils

from ovwsod_jax import hosts


@contextlib.contextmanager
def watch() -> Iterator[Callable[[int], bool]]:
    """Gives a function that says whether to stop after a step. Call it at every step."""
    if hosts.joined():
        # JAX's runtime has taken the signal, and agrees on a step that no process has passed.
        yield multihost_utils.reached_preemption_sync_point
    elif threading.current_thread() is not threading.main_thread():
        yield lambda _: False  # Python gives signals to the main thread alone.
    else:
        signals: list[int] = []
        before = signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
        try:
            yield lambda _: bool(signals)
        finally:
            signal.signal(signal.SIGTERM, before)
