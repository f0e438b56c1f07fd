"""Writing files whole or not at all, and naming things by their content."""

import contextlib
import hashlib
import json
import re
import uuid
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a temporary path, which replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(value, indent=indent) + "\n", encoding="utf-8")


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


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:24]
