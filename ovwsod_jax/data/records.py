"""What every reader gives: records of images, and the names of the classes."""

import contextlib
import io
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np
from jaxtyping import Bool, Float, Int

from ovwsod_jax.data.images import Size, read_size
from ovwsod_jax.data.masks import Mask, Runs, paste
from ovwsod_jax.errors import UserError
from ovwsod_jax.files import File, as_path, digest, file_digest
from ovwsod_jax.ops.host_boxes import rescale


@dataclass(frozen=True, slots=True)
class Record:
    """One image. It has no boxes, so nothing that takes records can learn from them.

    Attributes:
      file: Its path as text, which for millions of images takes a third of the memory.
      mentions: The concepts of its captions, once for each time that they are named.
      packed: Its bytes, if they lie among others. `file` is then only a name.
    """

    id: str
    file: str
    size: Size
    digest: str
    tags: tuple[str, ...] = ()
    captions: tuple[str, ...] = ()
    mentions: tuple[str, ...] = ()
    packed: File | None = None

    @classmethod
    def listed(
        cls,
        path: Path,
        tags: Iterable[str] = (),
        captions: Iterable[str] = (),
        mentions: Iterable[str] = (),
    ) -> Record:
        """With no size or digest, until `opening` has looked at the file."""
        texts, names = tuple(filter(None, map(tidy, captions))), tuple(sorted(set(tags)))
        return cls(path.stem, str(path), (0, 0), "", names, texts, tuple(mentions))

    @classmethod
    def of(cls, id: str, path: Path) -> Record:
        return cls(id, str(path), read_size(path), file_digest(path))

    @property
    def path(self) -> Path:
        return as_path(self.file)

    @property
    def image(self) -> File:
        return self.packed or self.path

    @property
    def wide(self) -> bool:
        return bool(self.size[1] > self.size[0])


class Objects(NamedTuple):
    """One image's annotated objects, as 0-based boxes.

    Attributes:
      difficult: VOC's `difficult` or COCO's `iscrowd`: it need not be found.
      areas: The areas of the masks, if they are known.
      masks: Only from `Dataset.with_masks`.
    """

    boxes: Float[np.ndarray, "G 4"]
    names: tuple[str, ...]
    difficult: Bool[np.ndarray, " G"]
    areas: Float[np.ndarray, " G"] | None = None
    masks: Sequence[Mask] | None = None

    def take(self, rows: Int[np.ndarray, " N"]) -> Objects:
        areas = None if self.areas is None else self.areas[rows]
        masks = self.masks and [self.masks[i] for i in rows]
        names = tuple(self.names[i] for i in rows)
        return Objects(self.boxes[rows], names, self.difficult[rows], areas, masks)


class Federation(NamedTuple):
    """What an LVIS file adds: it annotates only some classes in each image.

    Attributes:
      frequency, images: Of each class, "r", "c" or "f", and its images in the whole training set.
      absent, partial: For each record, classes that it surely lacks, and whose objects it has but
        in part.
    """

    frequency: Mapping[str, str]
    images: Mapping[str, int]
    absent: Sequence[Sequence[str]]
    partial: Sequence[Sequence[str]]


class Found(NamedTuple):
    """One image's detections by falling score, in pixels of the upright original."""

    boxes: Float[np.ndarray, "D 4"]
    scores: Float[np.ndarray, " D"]
    labels: np.ndarray
    masks: Sequence[Runs] | None = None

    @classmethod
    def of(cls, detections: Sequence[Any], size: np.ndarray, record: Record) -> Found:
        """From the padded `Detections` of the image scaled to `size`."""
        boxes, scores, labels, valid, chances = detections
        boxes = rescale(boxes, size, record.size).clip(0, np.array(record.size[::-1] * 2, "f4"))
        kept = valid & (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
        masks = None
        if chances is not None:
            masks = [paste(chances[i], boxes[i], record.size) for i in np.flatnonzero(kept)]
        return cls(boxes[kept], scores[kept], labels[kept], masks)


@dataclass(frozen=True)
class Dataset:
    """Records in the order of their `source`. Learning from tags never calls `read_objects`.

    Attributes:
      categories: The classes that the source lists, with or without an image, in its order.
      load_masks: Reads each image's masks, if the source has any. They take much memory.
      metrics: Whose rules score it: "voc", or "coco", which are LVIS's with a `federation`.
      voc_year: For the result files of VOC's server, such as "VOC2007".
      skipped: What was wrong with each image that it lists but does not hold.
    """

    source: Path
    records: tuple[Record, ...]
    read_objects: Callable[[Record], Objects] | None = None
    categories: tuple[str, ...] = ()
    load_masks: Callable[[], Mapping[Path, Sequence[Mask]]] | None = None
    federation: Federation | None = None
    metrics: str = "voc"
    voc_year: str = ""
    name: str = ""
    skipped: tuple[str, ...] = ()

    def with_masks(self) -> Dataset:
        """The same, with objects that have their `masks`."""
        assert self.load_masks and self.read_objects
        masks, read = self.load_masks(), self.read_objects
        return replace(self, read_objects=lambda r: read(r)._replace(masks=masks[r.path]))

    @property
    def split(self) -> str:
        """Its short name, such as "test"."""
        return self.name or self.source.stem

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


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with io.TextIOWrapper(path.open("rb"), "utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text; save it again as UTF-8") from error


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()
