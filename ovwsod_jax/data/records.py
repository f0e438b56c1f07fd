"""What every reader gives: records of images, and the names of the classes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from ovwsod_jax.data.images import Size, read_size
from ovwsod_jax.errors import UserError
from ovwsod_jax.files import digest, file_digest


@dataclass(frozen=True, slots=True)
class Record:
    """One image. It has no boxes, so nothing that takes records can learn from them."""

    id: str
    path: Path
    size: Size
    digest: str
    tags: tuple[str, ...] = ()

    @classmethod
    def of(cls, id: str, path: Path, tags: Iterable[str] = ()) -> "Record":
        return cls(id, path, read_size(path), file_digest(path), tuple(sorted(set(tags))))


class Objects(NamedTuple):
    """One image's annotated objects, as 0-based boxes."""

    boxes: Float[np.ndarray, "G 4"]
    names: tuple[str, ...]
    difficult: Bool[np.ndarray, " G"]


class Found(NamedTuple):
    """One image's detections by falling score, in pixels of the upright original."""

    boxes: Float[np.ndarray, "D 4"]
    scores: Float[np.ndarray, " D"]
    labels: np.ndarray


@dataclass(frozen=True)
class Dataset:
    """Records in the order of their `source`. Only evaluation calls `read_objects`."""

    source: Path
    records: tuple[Record, ...]
    read_objects: Callable[[Record], Objects] | None = None

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(sorted({tag for record in self.records for tag in record.tags}))

    @property
    def tagged(self) -> tuple[Record, ...]:
        return tuple(record for record in self.records if record.tags)

    @property
    def digest(self) -> str:
        """Changes with any image or any tag, and not with where the files lie."""
        return digest([(record.digest, record.tags) for record in self.records])


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text; save it again as UTF-8") from error
