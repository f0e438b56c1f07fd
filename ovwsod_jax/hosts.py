"""The processes of a run. A plain run is one, and never looks for others."""

import logging
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn, cast

import numpy as np

from ovwsod_jax.errors import UserError

# JAX ends a process once another has been silent for this long.
_HEARTBEAT_SECONDS = 60
_PIECE_BYTES = 1 << 22
_joined = False


def join(coordinator: str | None, processes: int | None, process: int | None) -> None:
    """With no arguments, JAX finds the cluster: a TPU slice, a SLURM job or an MPI one."""
    import jax

    global _joined
    is_loopback = coordinator and coordinator.startswith(("127.", "localhost:"))
    try:
        jax.distributed.initialize(
            coordinator,
            processes,
            process,
            cluster_detection_method="deactivate" if coordinator else None,
            coordinator_bind_address=coordinator if is_loopback else None,
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        )
    except (ValueError, RuntimeError) as error:
        raise UserError(
            f"cannot join a cluster: {error} Outside a TPU slice or a SLURM job, --distributed "
            "needs --coordinator, --processes and --process"
        ) from error
    _joined = True


def joined() -> bool:
    return _joined


def index() -> int:
    return sys.modules["jax"].process_index() if _joined else 0


def count() -> int:
    return sys.modules["jax"].process_count() if _joined else 1


def each[Value](function: Callable[[], Value]) -> list[Value]:
    """Every process's result. All must call this, and a failure in one is raised in all."""
    if count() == 1:
        return [function()]
    try:
        own: Value | UserError = function()
    except (UserError, OSError) as error:
        own = UserError(str(error))
    results = [pickle.loads(data) for data in _gathered(pickle.dumps(own))]
    for result in results:
        if isinstance(result, UserError):
            raise result
    return results


def first[Value](function: Callable[[], Value]) -> Value:
    """Runs it in the first process alone. The others wait, and get its result."""
    return cast(Value, each(lambda: None if index() else function())[0])


def joint[Value](
    function: Callable[[Sequence[Value]], Sequence[object]], items: Sequence[Value]
) -> list:
    """`function(items)`, which gives a result for each item, in a share per process."""
    results: list = [None] * len(items)
    own = items[index() :: count()]
    parts = each(lambda: function(own) if own else [])
    for i, part in enumerate(parts):
        results[i :: len(parts)] = part
    return results


def abandon(status: int) -> NoReturn:
    """Ends this process at once. An ordinary exit would wait for others that wait for it."""
    logging.shutdown()
    sys.stdout.flush()
    os._exit(status)


def _gathered(data: bytes) -> list[bytes]:
    from jax.experimental.multihost_utils import process_allgather

    pieces = np.ravel(process_allgather(np.int32(-(-len(data) // 1024))))
    most = 1024 * int(pieces.max())
    # Few sizes, since each is compiled. Unpickling ignores the padding.
    size = min(1 << (most - 1).bit_length(), _PIECE_BYTES)
    padded = np.frombuffer(data.ljust(-(-most // size) * size), np.uint8).reshape(-1, size)
    rows = np.concatenate([process_allgather(piece) for piece in padded], axis=1)
    return [row.tobytes() for row in rows]
