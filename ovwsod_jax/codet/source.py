"""How a record becomes a view: its scale, crop and flip, its padding, and its canvas."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from ml_collections import ConfigDict

from ovwsod_jax.codet.examples import View, make_view
from ovwsod_jax.codet.settings import is_cascade
from ovwsod_jax.data.cache import Store
from ovwsod_jax.data.canvases import Canvases, coarse_step
from ovwsod_jax.data.images import Size, read_image, resize, scaled_size
from ovwsod_jax.data.records import Record
from ovwsod_jax.nets import backbones, pyramids
from ovwsod_jax.ops.host_boxes import mirror, rescale


class Scale(NamedTuple):
    """With `jitter`, the long side is a random multiple of `short_side`, and cropped to that."""

    short_side: int
    long_side: int
    jitter: tuple[float, float] = (0.0, 0.0)


def scale_of(config: ConfigDict, use: str) -> Scale:
    """For the "box" stage, the CoDet stage's "train" or "captions", "eval", or "new" images."""
    data, train = config.data, config.train
    return {
        "box": Scale(train.box_stage_side or train.short_side, data.long_side, train.jitter),
        "train": Scale(train.short_side, data.long_side, train.jitter),
        "captions": Scale(train.caption_short_side, data.caption_long_side, train.caption_jitter),
        **dict.fromkeys(("eval", "new"), Scale(config.eval.short_side, data.long_side)),
    }[use]


class Place(NamedTuple):
    """A record that is resized to `scaled`, cropped to `size` from `corner`, and maybe mirrored.

    Attributes:
      factor: What scale jitter multiplies coordinates by; the resized sides are rounded down.
    """

    record: Record
    scaled: Size
    size: Size
    flip: bool = False
    corner: Size = (0, 0)
    factor: float = 0.0

    def boxes(self, boxes: Float[np.ndarray, "N 4"]) -> Float[np.ndarray, "N 4"]:
        if self.factor:
            boxes = boxes * self.factor - self.corner[::-1] * 2
        else:
            boxes = rescale(boxes, self.record.size, self.scaled)
        return mirror(boxes, self.size[1]) if self.flip else boxes

    def points(self, points: Float[np.ndarray, "N 2"]) -> Float[np.ndarray, "N 2"]:
        return self.boxes(np.tile(points, 2))[:, :2]


class Source:
    """Some records at one scale, as pixels or as their cached maps."""

    def __init__(
        self, config: ConfigDict, records: Sequence[Record], use: str, features: Store | None = None
    ) -> None:
        kind = backbones.KINDS[config.model.backbone].module
        self.records, self._scale, self._features = records, scale_of(config, use), features
        self._multiple, self._cell = kind.multiple, kind.stride if features else 1
        self.rounding = pyramids.MULTIPLE if is_cascade(config) else 1
        self._step = (pyramids.MULTIPLE if is_cascade(config) else kind.stride) // self._cell
        if use == "new":  # Coarse canvases are likely to serve later images too.
            self._step = coarse_step(kind.multiple)
        self._square = config.model.square

    def size(self, record: Record) -> Size:
        return scaled_size(record.size, *self._scale[:2], self._multiple)

    def place(self, record: Record, rng: np.random.Generator | None = None) -> Place:
        """With `rng`, for training."""
        flip, (side, _, jitter) = bool(rng and rng.random() < 0.5), self._scale
        if not (rng and any(jitter)):
            return Place(record, self.size(record), self.size(record), flip)
        factor = rng.uniform(*jitter) * side / max(record.size)
        height, width = (max(int(length * factor), 1) for length in record.size)
        top, left = (int(max(length - side, 0) * rng.random()) for length in (height, width))
        size = min(height, side), min(width, side)
        return Place(record, (height, width), size, flip, (top, left), factor)

    def need(self, places: Sequence[Place]) -> Int[np.ndarray, " 2"]:
        return self._extent([place.size for place in places]) // self._cell

    def largest(self) -> Int[np.ndarray, " 2"]:
        """A canvas for any image, or without jitter for any wide one."""
        short, long, jitter = self._scale
        sides = (short, short) if any(jitter) else (min(short, long), long)
        return -(-self._extent([sides]) // self._cell // self._step) * self._step

    def canvases(self, limit: int) -> Canvases:
        """A shape for each orientation, and tighter ones up to `limit` in all. Jitter has one."""
        needs = self.largest()[None]
        if not any(self._scale.jitter):
            kinds = {record.size: record for record in self.records}
            own = {size: self.need([self.place(record)]) for size, record in kinds.items()}
            needs = np.array([own[record.size] for record in self.records])
            # Rounding can make a wide image square, and it still shares batches with wide ones.
            wide = np.array([record.wide and not self._square for record in self.records])
            needs[wide] = np.maximum(needs[wide], needs[wide, :1] + (0, 1))
        return Canvases(needs, (self._step,) * 2, lambda shapes: shapes.prod(axis=1), limit, 0.05)

    def view(self, place: Place, canvas: Sequence[int], block: Sequence[Place] = ()) -> View:
        if self._features:
            image = self._features[place.record]["map"]
        else:
            (top, left), (height, width) = place.corner, place.size
            image = resize(read_image(place.record.image), place.scaled)
            image = image[top : top + height, left : left + width]
        extent = self._extent([each.size for each in (place, *block)]).tolist()
        return make_view(image[:, :: -1 if place.flip else 1], place.size, extent, canvas)

    def _extent(self, sizes: Sequence[Size]) -> Int[np.ndarray, " 2"]:
        """How far the authors pad a block."""
        return self.extent(np.max(sizes, axis=0))

    def extent(self, most: Any) -> Any:
        """That of a block whose largest sides are `most`, which may be traced."""
        if self._square:
            return 0 * most + self._square // (1 + (2 * most.max() <= self._square))
        return most + -most % self.rounding
