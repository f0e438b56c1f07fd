"""Region proposals, and their making by selective search."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from ovwsod_jax.data.images import Pixels, Size, resize, scaled_size

_SMALLEST_SIDE = 16


class Proposals(NamedTuple):
    """One image's boxes and, once HGPS has run, its clusters of them."""

    boxes: Int[np.ndarray, "N 4"]
    objectness: Float[np.ndarray, " N"]
    cluster_classes: Int[np.ndarray, " M"]
    cluster_members: Bool[np.ndarray, "M N"]

    @classmethod
    def plain(cls, boxes: np.ndarray, objectness: np.ndarray) -> "Proposals":
        clusters = np.zeros(0, np.int32), np.zeros((0, len(boxes)), bool)
        return cls(boxes.astype(np.int32), objectness.astype(np.float32), *clusters)

    def take(self, index: np.ndarray) -> "Proposals":
        """Picks or reorders boxes. A cluster left with no member is deleted."""
        members = self.cluster_members[:, index]
        alive = members.any(axis=1)
        return Proposals(
            self.boxes[index], self.objectness[index], self.cluster_classes[alive], members[alive]
        )

    def clipped(self, size: Size) -> "Proposals":
        """Clips the boxes to an image, and drops those with no area."""
        boxes = np.clip(self.boxes, 0, size[::-1] * 2).astype(np.int32)
        return self._replace(boxes=boxes).take((boxes[:, 2:] > boxes[:, :2]).all(axis=1))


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
    boxes = np.unique(np.round(found * np.tile((width, height) / size[::-1], 2)), axis=0)
    boxes = boxes[np.argsort(-np.prod(boxes[:, 2:] - boxes[:, :2], axis=1), kind="stable")]
    return Proposals.plain(boxes, np.linspace(1, 0, len(boxes))).clipped((height, width))
