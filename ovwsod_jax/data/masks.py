"""Masks on the host: COCO's polygons and run lengths, and pasting."""

import math
from typing import Any

import numpy as np
from jaxtyping import Bool, Float
from pycocotools import mask as coco_masks

from ovwsod_jax.data import limits
from ovwsod_jax.data.images import Size

Points = Float[np.ndarray, "N 2"]
# COCO's run lengths: {"size": [height, width], "counts": text}.
Runs = dict[str, Any]
# Polygons, or run lengths. An object with no mask has no polygon.
Mask = list[Points] | Runs


def parse(segmentation: Any) -> Mask:
    """From a COCO file. Polygons of fewer than three points have no area, and are left out."""
    if isinstance(segmentation, dict):
        (height, width), counts = map(int, segmentation["size"]), segmentation["counts"]
        limits.check(abs(height * width), "pixels", "a mask")
        runs = {"size": [height, width], "counts": counts}
        if not isinstance(counts, str) and (sum(counts) != height * width or min(counts) < 0):
            raise ValueError(f"its mask's run lengths do not add up to {height}x{width} pixels")
        return (
            runs
            if isinstance(counts, str)
            else _as_text(coco_masks.frPyObjects(runs, height, width))
        )
    if segmentation and not isinstance(segmentation[0], list):
        segmentation = [segmentation]
    polygons = [np.array(part, float).reshape(-1, 2) for part in segmentation or ()]
    if not all(np.all(np.abs(polygon) < 1e6) for polygon in polygons):
        raise ValueError("a polygon has a point that is missing or far outside the image")
    return [polygon for polygon in polygons if len(polygon) > 2]


def to_json(mask: Mask) -> Any:
    """What `parse` reads."""
    return mask if isinstance(mask, dict) else [part.ravel().tolist() for part in mask]


def from_pixels(pixels: Bool[np.ndarray, "H W"]) -> Runs:
    return _as_text(coco_masks.encode(np.asfortranarray(pixels, np.uint8)))


def to_runs(mask: Mask, size: Size) -> Runs:
    if isinstance(mask, dict):
        return mask
    parts = coco_masks.frPyObjects(to_json(mask), *size)
    return _as_text(coco_masks.merge(parts))


def to_pixels(runs: Runs) -> Bool[np.ndarray, "H W"]:
    return coco_masks.decode(runs).astype(bool)


def paste(chances: Float[np.ndarray, "P P"], box: Float[np.ndarray, " 4"], size: Size) -> Runs:
    """The pixels where `chances`, stretched over `box`, reach a half."""

    def weights(start: float, end: float, room: int) -> tuple[int, np.ndarray]:
        pixels = np.arange(room)[max(math.floor(start), 0) : max(math.ceil(end), 0)]
        place = (pixels + 0.5 - start) * (len(chances) / (end - start)) - 0.5
        return int(pixels.min(initial=room)), np.maximum(
            1 - np.abs(place[:, None] - np.arange(len(chances))), 0
        )

    (x1, y1, x2, y2), (height, width) = box.tolist(), size
    (left, columns), (top, rows) = weights(x1, x2, width), weights(y1, y2, height)
    # Runs go down the columns, so only those of the box need be looked at.
    strip = np.zeros((len(columns), height), bool)
    strip[:, top : top + len(rows)] = columns @ chances.T @ rows.T >= 0.5
    changes = left * height + np.flatnonzero(np.diff(strip.ravel(), prepend=False, append=False))
    counts = np.diff(changes[changes < height * width], prepend=0, append=height * width)
    return _as_text(coco_masks.frPyObjects({"size": size, "counts": counts.tolist()}, *size))


def _as_text(runs: Runs) -> Runs:
    return {"size": list(map(int, runs["size"])), "counts": runs["counts"].decode("ascii")}
