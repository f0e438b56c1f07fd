"""One run at a time in a work directory. A run that is killed leaves nothing stuck."""

import contextlib
import fcntl
import logging
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from ovwsod_jax.errors import UserError
from ovwsod_jax.files import in_bucket

# A bucket takes one write to an object each second, at most.
_BEAT_SECONDS = 5.0
_BEATS_TO_EXPIRE = 9
_log = logging.getLogger(__name__)


def hold(workdir: Path) -> contextlib.AbstractContextManager[None]:
    busy = UserError(f"another run is using {workdir}; stop it, or use a new --workdir")
    return (_lease if in_bucket(workdir) else _flock)(workdir / ".lock", busy)


@contextlib.contextmanager
def _flock(path: Path, busy: UserError) -> Iterator[None]:
    """The kernel lets go of it when the process ends, however that happens."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise busy from None
        yield


@contextlib.contextmanager
def _lease(path: Path, busy: UserError) -> Iterator[None]:
    """A live run keeps rewriting the object, so one that stays the same is a dead run's."""

    def read() -> str:
        with contextlib.suppress(FileNotFoundError):
            return path.read_text()
        return ""

    def watch(text: str, beats: int) -> None:
        for _ in range(beats):
            time.sleep(_BEAT_SECONDS)
            if read() not in (text, ""):
                raise busy

    def renew() -> None:
        while not released.wait(_BEAT_SECONDS):
            with contextlib.suppress(OSError):  # The next beat tries again.
                path.write_text(uuid.uuid4().hex)

    if earlier := read():
        _log.info("waiting to see whether the run that last used %s is alive", path.parent)
        watch(earlier, _BEATS_TO_EXPIRE)
    path.write_text(own := uuid.uuid4().hex)
    watch(own, 1)  # Of two runs that start together, the later to write goes on.
    released = threading.Event()
    thread = threading.Thread(target=renew, daemon=True)
    thread.start()
    try:
        yield
    finally:
        released.set()
        thread.join()
        path.unlink(missing_ok=True)
