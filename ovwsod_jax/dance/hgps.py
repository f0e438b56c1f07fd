"""HGPS: class heatmaps sort an image's proposals into clusters, one per suspected object."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import ndimage

from ovwsod_jax.data.images import Size
from ovwsod_jax.data.proposals import Proposals
from ovwsod_jax.ops.host_boxes import area, iou

_ADDED_OBJECTNESS = 0.7
_EIGHT_CONNECTED = np.ones((3, 3), bool)

_Box = Int[np.ndarray, " 4"]
_Boxes = Int[np.ndarray, "N 4"]
# By class, in visiting order: its heatmap, or each of its regions' outline and cores.
Heatmaps = Iterable[tuple[int, Float[np.ndarray, "H W"]]]
Regions = Iterable[tuple[int, list[tuple[_Box, _Boxes]]]]


@dataclass(frozen=True)
class Hgps:
    """The defaults are the paper's.

    Attributes:
      low: Heat at or above this outlines objects, which may touch.
      high: Heat at or above this marks the core of one object.
      enlarge: How much larger than its outline a proposal may be.
      min_area: Regions with a smaller box are discarded.
      min_pixels: So are those of fewer pixels.
      min_share: So are those with a box under this share of the largest at their threshold.
    """

    low: float = 0.3
    high: float = 0.8
    enlarge: float = 1.2
    min_area: int = 40
    min_pixels: int = 0
    min_share: float = 0.0

    def __call__(self, proposals: Proposals, heatmaps: Heatmaps) -> Proposals:
        """For heatmaps of the image's size."""
        heatmaps = list(heatmaps)
        size = heatmaps[0][1].shape if heatmaps else (0, 0)
        return self.cluster(proposals, self.regions(heatmaps, size), size)

    def regions(self, heatmaps: Heatmaps, size: Size) -> Regions:
        """In an image of `size`, which may be larger than its heatmaps."""
        for label, heat in heatmaps:
            room, own = size[::-1] * 2, heat.shape[::-1] * 2
            yield label, [(a * room // own, b * room // own) for a, b in self._regions(heat)]

    def cluster(self, proposals: Proposals, regions: Regions, size: Size) -> Proposals:
        """Adds the regions' own boxes and the clusters, and sorts by falling objectness."""
        boxes = proposals.boxes
        clusters: list[tuple[int, np.ndarray]] = []
        for label, own in regions:
            known = boxes
            for outline, cores in own:
                seeds = self._enlarged(cores, size) if len(cores) > 1 else outline[None]
                new = ~(seeds[:, None] == known).all(axis=2).any(axis=1)
                boxes = np.concatenate([boxes, seeds[new]])
                if not len(cores):
                    clusters.append((label, np.flatnonzero((boxes == outline).all(axis=1))[:1]))
                    continue
                limit = self._enlarged(outline[None], size)
                members = _inside(cores[:, None], boxes) & _inside(boxes, limit)
                # A shared proposal goes to the core it fits best, even one it does not contain.
                owned = iou(seeds[:, None], boxes).argmax(axis=0) == np.arange(len(cores))[:, None]
                members &= owned | (members.sum(axis=0) < 2)
                clusters += [(label, np.flatnonzero(row)) for row in members]

        added = np.full(len(boxes) - len(proposals.boxes), _ADDED_OBJECTNESS, np.float32)
        objectness = np.concatenate([proposals.objectness, added])
        mask = np.zeros((len(clusters), len(boxes)), bool)
        for row, (_, index) in zip(mask, clusters, strict=True):
            row[index] = True
        classes = np.array([label for label, _ in clusters], np.int32)
        order = np.lexsort((*boxes.T[::-1], -objectness))
        return Proposals(boxes[order].astype(np.int32), objectness[order], classes, mask[:, order])

    def _regions(self, heat: Float[np.ndarray, "H W"]) -> Iterator[tuple[_Box, _Boxes]]:
        """The box of each low region, and the boxes of the high regions among its pixels."""
        low_map, low_ids, outlines = self._components(heat >= self.low)
        high_map, high_ids, cores = self._components(heat >= self.high)
        parent = np.zeros(high_map.max() + 1, int)
        parent[high_map[high_map > 0]] = low_map[high_map > 0]
        for region, outline in zip(low_ids, outlines, strict=True):
            yield outline, cores[parent[high_ids] == region]

    def _components(self, mask: Bool[np.ndarray, "H W"]) -> tuple[np.ndarray, np.ndarray, _Boxes]:
        regions, _ = ndimage.label(mask, _EIGHT_CONNECTED)
        spans = [(x.start, y.start, x.stop, y.stop) for y, x in ndimage.find_objects(regions)]
        boxes = np.array(spans, int).reshape(-1, 4)
        areas = area(boxes)
        large = areas >= max(self.min_area, self.min_share * areas.max(initial=0))
        kept = np.flatnonzero(large & (np.bincount(regions[mask])[1:] >= self.min_pixels))
        return regions, kept + 1, boxes[kept]

    def _enlarged(self, boxes: _Boxes, size: tuple[int, ...]) -> _Boxes:
        margin = (Fraction(self.enlarge).limit_denominator(1000) - 1) / 2
        outwards = np.tile(boxes[:, 2:] - boxes[:, :2], 2) * (-1, -1, 1, 1)
        return np.clip(boxes + outwards * margin.numerator // margin.denominator, 0, size[::-1] * 2)


def _inside(inner: np.ndarray, outer: np.ndarray) -> np.ndarray:
    return np.all((inner - outer) * (1, 1, -1, -1) >= 0, axis=-1)
