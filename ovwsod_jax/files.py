"""Local and gs:// paths, writing files whole or not at all, and naming things by content."""

import contextlib
import hashlib
import importlib.util
import io
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol, cast

from ovwsod_jax.errors import UserError

BUCKET = "gs://"


class File(Protocol):
    """A path, or something inside a file that can be opened like one."""

    def open(self, mode: Any, /) -> IO[Any]: ...


class Bytes(NamedTuple):
    """A file in memory."""

    name: str
    data: bytes

    def open(self, _: str) -> IO[bytes]:
        return io.BytesIO(self.data)

    def __str__(self) -> str:
        return self.name


def as_path(text: str) -> Path:
    """In a bucket it is an `epath.Path`, which has most of the methods of a local one."""
    if "://" not in text:
        return Path(text)
    if not text.startswith(BUCKET):
        raise UserError(f"{text} is neither a local path nor a {BUCKET} one")
    if not importlib.util.find_spec("gcsfs"):
        raise UserError(f'{text} needs the extra "cloud": pip install "ovwsod_jax[cloud]"')
    import fsspec
    from etils import epath

    # Other hosts write there too.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    return cast(Path, epath.Path(text))


def in_bucket(path: Path) -> bool:
    return str(path).startswith(BUCKET)


def absolute(path: Path) -> Path:
    return path if in_bucket(path) else path.absolute()


def fetched(path: Path) -> Path:
    """The file itself, or for readers that need a local one, a temporary copy."""
    if not in_bucket(path):
        return path
    import fsspec

    return Path(fsspec.open_local(f"simplecache::{path}"))


def listed(folder: Path) -> list[Path]:
    return sorted(folder.iterdir()) if folder.is_dir() else []


def is_file(path: Path) -> bool:
    """False, too, for one that may not be looked at."""
    return path.is_file() if in_bucket(path) else os.path.isfile(path)


def folders_in(folder: Path) -> list[Path]:
    if not in_bucket(folder):
        return sorted(folder.glob("*/"))
    # Asking each object what it is would take a request apiece.
    return [path for path in listed(folder) if not path.suffix and path.is_dir()]


def copy(source: Path, target: Path) -> None:
    with source.open("rb") as old, target.open("wb") as new:
        shutil.copyfileobj(old, new)


def copy_below(source: Path, target: Path) -> None:
    """Copies the files anywhere in a local folder."""
    for file in filter(Path.is_file, source.rglob("*")):
        with replacing(target / file.relative_to(source).as_posix()) as temporary:
            copy(file, temporary)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a temporary local path, which replaces `path` if the block succeeds."""
    if in_bucket(path):
        with tempfile.TemporaryDirectory() as folder:
            yield (temporary := Path(folder) / "file")
            copy(temporary, path)  # An object appears only once it is whole.
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    write_text(path, json.dumps(value, indent=indent) + "\n")


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        # A file name that is not UTF-8 reaches us as characters that UTF-8 cannot hold.
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")


def digest(value: Any) -> str:
    """A short name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def digest_each(values: Iterable[Any]) -> str:
    """A name for very many values, which are never all in memory."""
    values = iter(values)
    return digest([digest(chunk) for chunk in iter(lambda: list(islice(values, 4096)), [])])


def as_file_name(name: str) -> str:
    """A user's name for something, as part of a file name that no other name gives."""
    safe = re.sub(r"[^\w -]", "_", name)[:40]
    return name if safe == name else f"{safe}_{digest(name)}"


def file_digest(path: File) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(cast(Any, file), "sha256").hexdigest()[:24]
