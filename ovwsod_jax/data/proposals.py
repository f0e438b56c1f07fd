"""Region proposals, and their making: by selective search, or as sliding windows."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from ovwsod_jax.data.images import Pixels, Size, read_image, resize, scaled_size
from ovwsod_jax.data.records import Record

_SMALLEST_SIDE = 16
# Of windows. The least side and the least step are shares of the image's long side.
_GROWTH, _LEAST_SIDE, _LEAST_STEP, _MOST_RATIO = 1.5, 0.07, 0.055, 3.6


class Proposals(NamedTuple):
    """One image's boxes and, once HGPS has run, its clusters of them."""

    boxes: Int[np.ndarray, "N 4"]
    objectness: Float[np.ndarray, " N"]
    cluster_classes: Int[np.ndarray, " M"]
    cluster_members: Bool[np.ndarray, "M N"]

    @classmethod
    def plain(cls, boxes: np.ndarray, objectness: np.ndarray) -> Proposals:
        clusters = np.zeros(0, np.int32), np.zeros((0, len(boxes)), bool)
        return cls(boxes.astype(np.int32), objectness.astype(np.float32), *clusters)

    def take(self, index: np.ndarray) -> Proposals:
        """Picks or reorders boxes. A cluster left with no member is deleted."""
        members = self.cluster_members[:, index]
        alive = members.any(axis=1)
        return Proposals(
            self.boxes[index], self.objectness[index], self.cluster_classes[alive], members[alive]
        )

    def clipped(self, size: Size) -> Proposals:
        """Clips the boxes to an image, and drops those with no area."""
        boxes = np.clip(self.boxes, 0, size[::-1] * 2).astype(np.int32)
        return self._replace(boxes=boxes).take((boxes[:, 2:] > boxes[:, :2]).all(axis=1))


def propose(record: Record, *, windows: bool = False, **search: Any) -> Proposals:
    """The arguments are `config.proposals.search`."""
    if windows:
        return sliding_windows(record.size)
    return selective_search(read_image(record.image), **search)


@functools.lru_cache(256)
def sliding_windows(size: Size) -> Proposals:
    """The whole image, and some 1,700 boxes in steps of half their sides, by falling area."""

    def spans(length: int) -> Iterator[np.ndarray]:
        side = float(length)
        while side == length or side >= _LEAST_SIDE * max(size):
            steps = np.ceil((length - side) / max(side / 2, _LEAST_STEP * max(size)) - 1e-6)
            yield np.linspace((0, side), (length - side, length), int(steps) + 1)
            side /= _GROWTH

    found = [(0, 0, size[1], size[0])]
    for rows, columns in itertools.product(spans(size[0]), spans(size[1])):
        if 1 / _MOST_RATIO <= rows[0, 1] / columns[0, 1] <= _MOST_RATIO:
            found += [(x[0], y[0], x[1], y[1]) for y, x in itertools.product(rows, columns)]
    return _by_area(np.array(found), size)


def selective_search(image: Pixels, *, long_side: int, scale: int, quality: bool) -> Proposals:
    """OpenCV's selective search at `long_side`, in the pixels of `image`.

    OpenCV finds the same set of boxes every time but ranks them with the C library's random
    numbers. They are ranked by area instead, which any number of threads reproduces.
    """
    import cv2

    height, width = image.shape[:2]
    size = np.maximum(scaled_size((height, width), long_side, long_side), _SMALLEST_SIDE)
    search = cv2.ximgproc.segmentation.createSelectiveSearchSegmentation()
    search.setBaseImage(np.ascontiguousarray(resize(image, tuple(size))[..., ::-1]))
    switch = (
        search.switchToSelectiveSearchQuality if quality else search.switchToSelectiveSearchFast
    )
    switch(base_k=scale, inc_k=scale)
    found = np.array([*search.process(), (0, 0, size[1], size[0])], np.float64)
    found[:, 2:] += found[:, :2]
    return _by_area(found * np.tile((width, height) / size[::-1], 2), (height, width))


def _by_area(boxes: Float[np.ndarray, "N 4"], size: Size) -> Proposals:
    boxes = np.unique(np.round(boxes), axis=0)
    boxes = boxes[np.argsort(-np.prod(boxes[:, 2:] - boxes[:, :2], axis=1), kind="stable")]
    return Proposals.plain(boxes, np.linspace(1, 0, len(boxes))).clipped(size)
