"""Masks as padded outlines, to train on."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ovwsod_jax.data.masks import Mask, Points, Runs, to_pixels
from ovwsod_jax.ops.polygons import Outline


def outline(masks: Sequence[Mask], move: Callable[[Points], Points], slots: int) -> Outline:
    """Each mask, moved, in `slots` vertices. One that has more is simplified until it fits."""
    vertices: Any = np.zeros((len(masks), slots, 2), np.float32)
    joined: Any = np.zeros((len(masks), slots), bool)
    for row, mask in enumerate(masks):
        polygons, start = _traced(mask) if isinstance(mask, dict) else mask, 0
        for polygon in _simplified([move(each) for each in polygons], slots):
            end = start + len(polygon)
            vertices[row, start:end], vertices[row, end] = polygon, polygon[0]
            joined[row, start:end], start = True, end + 1
    return Outline(vertices, joined)


def _simplified(polygons: list[Points], slots: int) -> list[Points]:
    """Details go from the smallest up, and so do whole parts once they are thinner than those."""
    kept, tolerance = polygons, 0.25
    while sum(len(polygon) + 1 for polygon in kept) > slots:
        import cv2

        coarser = (cv2.approxPolyDP(each.astype(np.float32), tolerance, True) for each in polygons)
        kept, tolerance = [each[:, 0] for each in coarser if len(each) > 2], 1.5 * tolerance
    return kept


def _traced(runs: Runs) -> list[Points]:
    """One polygon for each part. It goes out to each hole and back the same way."""
    import cv2

    # Contours pass through the centres of pixels, so smaller pixels put them nearer the edges.
    pixels = to_pixels(runs).astype(np.uint8).repeat(2, axis=0).repeat(2, axis=1)
    contours, tree = cv2.findContours(pixels, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    rings = [np.round((contour[:, 0] + 0.5) / 2) for contour in contours]
    parts: dict[int, list[Points]] = {}
    for i, ring in enumerate(rings):
        outer = i if tree[0, i, 3] < 0 else int(tree[0, i, 3])
        parts.setdefault(outer, []).extend([rings[outer][:1], ring, ring[:1]])
    return [np.concatenate(part) for part in parts.values()]
