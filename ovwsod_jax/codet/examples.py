"""Images, scaled and padded into the arrays that the model and the losses read."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt32

from ovwsod_jax.data.cache import Store
from ovwsod_jax.data.canvases import Canvases, pad
from ovwsod_jax.data.images import Size, read_image, resize, scaled_size
from ovwsod_jax.data.records import Objects, Record
from ovwsod_jax.nets import backbones
from ovwsod_jax.ops.host_boxes import mirror, rescale


class View(NamedTuple):
    """What the model sees. A batch has a leading axis on every field.

    Attributes:
      image: uint8 RGB pixels, or the backbone's floating-point map if that was cached.
      size: The true size in pixels. What lies beyond it is padding.
      extent: The largest size in the image's block, up to which the authors' padding reaches.
    """

    image: Shaped[Array, "H W channels"]
    size: Int[Array, " 2"]
    extent: Int[Array, " 2"]


class Truth(NamedTuple):
    """An image's objects, and how many more found no slot."""

    boxes: Float[Array, "G 4"]
    labels: Int[Array, " G"]
    valid: Bool[Array, " G"]
    dropped: Int[Array, ""]


class Boxed(NamedTuple):
    """An image with boxes. Its own `seed` draws its anchors and regions, on whatever device."""

    view: View
    truth: Truth
    seed: UInt32[Array, ""]


class Captioned(NamedTuple):
    """An image with captions.

    Attributes:
      concept: One that all images of its group mention.
      mentioned: All that it mentions itself.
      caption: The unit embedding of one of its captions, unless the image-text loss is off.
    """

    view: View
    concept: Int[Array, ""]
    mentioned: Bool[Array, " V"]
    caption: Float[Array, " D"] | None


class Batch(NamedTuple):
    """Groups lie in consecutive rows. The box-supervised stage has no `captioned` images."""

    boxed: Boxed
    captioned: Captioned | None = None


class Source:
    """Some records at one scale, as pixels or as their cached maps."""

    def __init__(
        self,
        records: Sequence[Record],
        backbone: str,
        sides: tuple[int, int],
        features: Store | None = None,
    ) -> None:
        kind = backbones.KINDS[backbone]
        self.records, self._sides, self._features = records, sides, features
        self._multiple, self._cell = kind.multiple, kind.stride if features else 1
        self._step = kind.stride // self._cell

    def size(self, record: Record) -> Size:
        return scaled_size(record.size, *self._sides, self._multiple)

    def need(self, records: Iterable[Record]) -> Int[np.ndarray, " 2"]:
        return np.max([self.size(record) for record in records], axis=0) // self._cell

    def canvases(self, limit: int) -> Canvases:
        """A shape for each orientation, and tighter ones up to `limit` in all."""
        needs = np.array([self.size(record) for record in self.records]) // self._cell
        # Rounding can make a wide image square, and it still shares batches with wide ones.
        wide = np.array([record.wide for record in self.records])
        needs[wide] = np.maximum(needs[wide], needs[wide, :1] + (0, 1))
        return Canvases(needs, (self._step,) * 2, lambda shapes: shapes.prod(axis=1), limit, 0.05)

    def view(
        self,
        record: Record,
        canvas: Sequence[int],
        block: Sequence[Record] = (),
        flip: bool = False,
    ) -> View:
        size = self.size(record)
        if self._features:
            image = self._features[record]["map"]
        else:
            image = resize(read_image(record.path), size)
        extent = np.max([self.size(each) for each in (record, *block)], axis=0)
        return make_view(image[:, :: -1 if flip else 1], size, extent, canvas)


def make_view(image: np.ndarray, size: Size, extent: Sequence[int], canvas: Sequence[int]) -> View:
    fields: list[Any] = [pad(image, canvas), np.array(size, np.int32), np.array(extent, np.int32)]
    return View(*fields)


def usable(objects: Objects, size: Size) -> Objects:
    """The objects to train on: clipped to the image, not empty, and not crowds or difficult."""
    boxes = objects.boxes.clip(0, size[::-1] * 2)
    kept = np.flatnonzero((boxes[:, 2:] - boxes[:, :2] > 1e-3).all(axis=1) & ~objects.difficult)
    return Objects(boxes[kept], tuple(objects.names[i] for i in kept), objects.difficult[kept])


def place(boxes: np.ndarray, size: Size, new_size: Size, flip: bool) -> np.ndarray:
    boxes = rescale(boxes, size, new_size)
    return mirror(boxes, new_size[1]) if flip else boxes


def make_truth(boxes: np.ndarray, labels: Sequence[int], slots: int) -> Truth:
    """If there are too many objects, the first ones are kept."""
    fields: list[Any] = [
        pad(boxes[:slots].astype(np.float32), [slots]),
        pad(np.array(labels[:slots], np.int32), [slots]),
        np.arange(slots) < len(boxes),
        np.int32(max(len(boxes) - slots, 0)),
    ]
    return Truth(*fields)
