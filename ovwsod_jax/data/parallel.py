"""Host work on all cores, in order, with a bounded look-ahead."""

import os
from collections.abc import Callable, Generator, Sequence

from ovwsod_jax import hosts


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_on_hosts[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    """Every result, though each process works out only its share. All must call this."""
    return hosts.joint(lambda own: list(prefetch(function, own)), items)


def prefetch[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], threads: int = 0
) -> Generator[Result]:
    """Maps `function` over `items` in Grain's threads, one per core unless told.

    Pillow, OpenCV and NumPy release the interpreter lock, so threads do run side by side.
    """
    if len(items) < 2:
        yield from map(function, items)
        return
    import grain

    threads = threads or cores()
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
    dataset = grain.MapDataset.source(items).map(function)
    iterator = iter(dataset.to_iter_dataset(options))
    try:
        yield from iterator
    finally:
        iterator.close()
