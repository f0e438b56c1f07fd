"""ArrayRecord files: written whole or not at all, and read by position from a disk or a bucket."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ovwsod_jax.errors import UserError, first_line
from ovwsod_jax.files import replacing

SUFFIX = ".array_record"
_MOST_OPEN = 256


@contextlib.contextmanager
def writing(path: Path, compress: bool = False) -> Iterator[Callable[[bytes], None]]:
    """Gives a function that appends a record."""
    from array_record.python.array_record_module import ArrayRecordWriter

    def checked(function: Callable[..., None], *arguments: bytes) -> None:
        try:
            function(*arguments)
        except RuntimeError as error:
            raise UserError(f"cannot write {path}: {first_line(error)}") from error

    with replacing(path) as temporary:
        options = "group_size:1," + ("zstd:3" if compress else "uncompressed")
        writer = ArrayRecordWriter(str(temporary), options)
        yield functools.partial(checked, writer.write)
        checked(writer.close)


def read(path: str, position: int) -> bytes:
    """One record, from the end if negative. The file stays open, so it must never change."""
    with _reporting(path):
        reader, lock = _kept_open(path)
        with lock:
            return reader.read([position + (position < 0) * reader.num_records()])[0]


def read_all(path: str) -> Iterator[bytes]:
    with _reporting(path), contextlib.closing(_open(path, "")) as reader:
        for _ in range(reader.num_records()):
            yield reader.read()


@contextlib.contextmanager
def _reporting(path: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, IndexError) as error:
        _kept_open.cache_clear()
        raise UserError(f"{path} is missing or damaged: {first_line(error)}") from error


@functools.lru_cache(_MOST_OPEN)
def _kept_open(path: str) -> tuple[Any, threading.Lock]:
    return _open(path, "readahead_buffer_size:0,max_parallelism:0"), threading.Lock()


def _open(path: str, options: str) -> Any:
    from array_record.python.array_record_module import ArrayRecordReader

    reader = ArrayRecordReader(path, options, file_reader_buffer_size=1 << 15)
    if not reader.ok():
        reader.close()  # It raises the cause.
    return reader
