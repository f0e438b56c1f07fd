"""From a heatmap's regions to single objects, by the votes of their patches.

Most regions hold one object. So a network that learns, from each patch alone, where its region's
box lies, mostly learns where a head or a wheel sits in one object. In a region of several, its
votes gather around several centres. Each round learns again from the objects of the last.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy import ndimage

from ovwsod_jax.dance.heatmaps import CELL
from ovwsod_jax.dance.hgps import Hgps, Regions
from ovwsod_jax.dance.probes import Lesson, Probe, Trainer
from ovwsod_jax.data.cache import Store
from ovwsod_jax.data.records import Record
from ovwsod_jax.ops.host_boxes import area

_HIDDEN, _LOG_PRIOR = 128, 1.2
# Distances between votes are in the sides of their boxes.
_AGREEING, _SAME_OBJECT = 0.2, 0.35
# A further object needs so many votes, that share of the first's, and that share of its own box.
_FEWEST_VOTES, _LEAST_SHARE = 3, 0.15


class _Object(NamedTuple):
    """Its boxes in the heatmap's pixels, and its patches."""

    label: int
    outline: Int[np.ndarray, " 4"]
    core: Int[np.ndarray, " 4"]
    patches: Int[np.ndarray, " n"]


class Splitter:
    """It takes the thresholds of `hgps`."""

    def __init__(self, trainer: Trainer, heatmaps: Store, hgps: Hgps, rounds: int) -> None:
        self._trainer, self._heatmaps, self._hgps = trainer, heatmaps, hgps
        self._voter: Probe | None = None
        for _ in range(rounds):
            batches = trainer.sampled("objects", self._teach)
            self._voter = trainer.fit(
                "learning boxes", _loss, batches, [_HIDDEN, 4], 3e-3, 0.1, 0.3
            )

    def __call__(self, record: Record) -> Regions:
        """Each object as a region with one core, in the image's pixels."""
        grid = self._trainer.features[record]["map"]
        scale = np.tile(np.divide(record.size, grid.shape[:2])[::-1], 2) / CELL
        for label, *boxes, _ in self._objects(record, grid):
            outline, core = np.rint(boxes * scale).astype(int)
            if area(core) > 0 and area(outline) >= self._hgps.min_area:
                yield label, [(outline, core[None])]

    def _teach(self, record: Record) -> Lesson:
        grid = self._trainer.features[record]["map"]
        centres = _centres(grid.shape)
        reach, odds = np.ones((len(centres), 4), np.float32), np.zeros(len(centres))
        for _, outline, _, own in self._objects(record, grid):
            reach[own] = np.maximum(
                (outline / CELL - np.tile(centres[own], 2)) * (-1, -1, 1, 1), 0.05
            )
            odds[own] = len(own) ** -0.75
        return grid.reshape(len(centres), -1), reach, odds

    def _objects(self, record: Record, grid: np.ndarray) -> Iterator[_Object]:
        if not record.tags:
            return
        entry, hgps = self._heatmaps[record], self._hgps
        for label, heat in zip(entry["classes"].tolist(), entry["maps"].astype("f4"), strict=True):
            regions, _ = ndimage.label(heat >= hgps.low)
            coarse = regions[CELL // 2 :: CELL, CELL // 2 :: CELL]
            if not coarse.any():
                continue
            owners = self._owners(grid, coarse.ravel()).reshape(coarse.shape)
            nearest = ndimage.distance_transform_edt(owners == 0, return_indices=True)[1]
            fine = owners[tuple(nearest)].repeat(CELL, 0).repeat(CELL, 1)
            fine *= np.isin(regions, coarse[coarse > 0])
            outlines, cores = _boxes(fine), _boxes(fine * (heat >= hgps.high))
            least = hgps.min_share * max(map(area, outlines.values()))
            for owner, outline in outlines.items():
                if area(outline) >= least:
                    own = np.flatnonzero(owners == owner)
                    yield _Object(label, outline, cores.get(owner, outline), own)

    def _owners(self, grid: np.ndarray, regions: Int[np.ndarray, " T"]) -> Int[np.ndarray, " T"]:
        """From each patch's region to its object, both counted from 1."""
        if not self._voter:
            return regions
        own = np.flatnonzero(regions)
        reach = np.exp(self._voter(grid.reshape(len(regions), -1)[own]).clip(-5, 5) + _LOG_PRIOR)
        centres = _centres(grid.shape)[own] + (reach[:, 2:] - reach[:, :2]) / 2
        sides = reach[:, 2:] + reach[:, :2]

        def distances(rows: np.ndarray) -> Float[np.ndarray, "n n"]:
            both = zip(centres[rows].T, sides[rows].T, strict=True)
            return np.hypot(*(2 * (at[:, None] - at) / (side[:, None] + side) for at, side in both))

        leaders = np.zeros(len(own), int)
        for region in np.unique(regions[own]):
            rows = np.flatnonzero(regions[own] == region)
            apart = distances(rows)
            modes = _modes(apart, sides[rows].prod(axis=1))
            leaders[rows] = rows[modes][apart[modes].argmin(axis=0)]
        # Pieces that something in front has parted still vote for one centre.
        leaders, index = np.unique(leaders, return_inverse=True)
        owners = np.zeros_like(regions)
        owners[own] = 1 + (distances(leaders) < _SAME_OBJECT).argmax(axis=1)[index]
        return owners


def _modes(distances: Float[np.ndarray, "n n"], areas: Float[np.ndarray, " n"]) -> list[int]:
    """The votes that many others agree with, each away from the stronger ones."""
    agreeing, free = np.float32(distances < _AGREEING), np.ones(len(areas), np.float32)
    modes: list[int] = []
    least = 0.0
    while (support := agreeing @ free * free).max() >= max(least, 1):
        best = int(support.argmax())
        if not modes or support[best] > _LEAST_SHARE * areas[best]:
            modes.append(best)
        least = least or max(_LEAST_SHARE * support[best], _FEWEST_VOTES)
        free[distances[best] < 2 * _AGREEING] = 0
    return modes


def _loss(outputs: Float[Array, "N 4"], reach: Float[Array, "N 4"]) -> Float[Array, ""]:
    """Minus the IoU of boxes that are given by how far they reach from a patch."""

    def size(x: Array) -> Array:
        return (x[:, 0] + x[:, 2]) * (x[:, 1] + x[:, 3])

    voted = jnp.exp(outputs + _LOG_PRIOR)
    common = size(jnp.minimum(voted, reach))
    return -jnp.mean(common / (size(voted) + size(reach) - common))


def _centres(shape: tuple[int, ...]) -> Float[np.ndarray, "T 2"]:
    return np.indices(shape[:2], np.float32)[::-1].reshape(2, -1).T + 0.5


def _boxes(owners: Int[np.ndarray, "H W"]) -> dict[int, Int[np.ndarray, " 4"]]:
    spans = enumerate(ndimage.find_objects(owners), 1)
    return {i: np.array([s[1].start, s[0].start, s[1].stop, s[0].stop]) for i, s in spans if s}
