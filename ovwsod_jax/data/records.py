"""What every reader gives: records of images, and the names of the classes."""

import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from ovwsod_jax.data.images import Size, read_size
from ovwsod_jax.errors import UserError
from ovwsod_jax.files import digest, file_digest
from ovwsod_jax.ops.host_boxes import rescale


@dataclass(frozen=True, slots=True)
class Record:
    """One image. It has no boxes, so nothing that takes records can learn from them.

    Attributes:
      mentions: The concepts of its captions, once for each time that they are named.
    """

    id: str
    path: Path
    size: Size
    digest: str
    tags: tuple[str, ...] = ()
    captions: tuple[str, ...] = ()
    mentions: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        id: str,
        path: Path,
        tags: Iterable[str] = (),
        captions: Iterable[str] = (),
        mentions: Iterable[str] = (),
    ) -> "Record":
        texts = tuple(text for text in map(tidy, captions) if text)
        size, names = read_size(path), tuple(sorted(set(tags)))
        return cls(id, path, size, file_digest(path), names, texts, tuple(mentions))

    @property
    def wide(self) -> bool:
        return bool(self.size[1] > self.size[0])


class Objects(NamedTuple):
    """One image's annotated objects, as 0-based boxes.

    Attributes:
      difficult: VOC's `difficult` or COCO's `iscrowd`: it need not be found.
      areas: The areas of the masks, if they are known.
    """

    boxes: Float[np.ndarray, "G 4"]
    names: tuple[str, ...]
    difficult: Bool[np.ndarray, " G"]
    areas: Float[np.ndarray, " G"] | None = None


class Found(NamedTuple):
    """One image's detections by falling score, in pixels of the upright original."""

    boxes: Float[np.ndarray, "D 4"]
    scores: Float[np.ndarray, " D"]
    labels: np.ndarray

    @classmethod
    def of(cls, detections: Sequence[np.ndarray], size: np.ndarray, record: Record) -> "Found":
        """From the padded `Detections` of the image scaled to `size`."""
        boxes, scores, labels, valid = detections
        boxes = rescale(boxes, size, record.size).clip(0, np.array(record.size[::-1] * 2, "f4"))
        kept = valid & (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
        return cls(boxes[kept], scores[kept], labels[kept])


@dataclass(frozen=True)
class Dataset:
    """Records in the order of their `source`. Learning from tags never calls `read_objects`.

    Attributes:
      categories: The classes that the source lists, with or without an image, in its order.
    """

    source: Path
    records: tuple[Record, ...]
    read_objects: Callable[[Record], Objects] | None = None
    categories: tuple[str, ...] = ()

    @property
    def classes(self) -> tuple[str, ...]:
        """Those that some image is tagged with."""
        tags = {tag for record in self.records for tag in record.tags}
        return tuple(name for name in self.categories or sorted(tags) if name in tags)

    @property
    def vocabulary(self) -> tuple[str, ...]:
        return self.categories or self.classes

    @property
    def tagged(self) -> tuple[Record, ...]:
        return tuple(record for record in self.records if record.tags)

    @property
    def digest(self) -> str:
        """Changes with any image or any tag, and not with where the files lie."""
        return digest([(record.digest, record.tags) for record in self.records])


def tidy(text: str) -> str:
    """Text without the differences that nobody sees: spacing, NULs and Unicode's forms."""
    return " ".join(unicodedata.normalize("NFC", text.replace("\0", "")).split())


def distinct_names(texts: Iterable[str]) -> list[str]:
    """Tidy names in their order. Of those that differ only in case, the first is kept."""
    names: dict[str, str] = {}
    for name in filter(None, map(tidy, texts)):
        names.setdefault(name.casefold(), name)
    return list(names.values())


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text; save it again as UTF-8") from error
