"""Whether two models find the same things."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ovwsod_jax.serving.results import Result


class Tolerance(NamedTuple):
    """A box may move by `pixels` and by a `share` of its longer side."""

    pixels: float
    share: float
    score: float


class Agreement(NamedTuple):
    """How many detections were compared, how many have a twin, and the twins' largest gaps."""

    compared: int
    matched: int
    pixels: float
    score: float


def compare(ours: Sequence[Result], theirs: Sequence[Result], tolerance: Tolerance) -> Agreement:
    """Each side's detections are looked for in the other's.

    One that scores like the other side's last may have just missed the cut, and is left out.
    """
    count, gaps = 0, []
    for first, second in (*zip(ours, theirs, strict=True), *zip(theirs, ours, strict=True)):
        for box, score, label in zip(first.boxes, first.scores, first.labels, strict=True):
            moved, changed = np.abs(second.boxes - box).max(axis=1), np.abs(second.scores - score)
            room = tolerance.pixels + tolerance.share * max(box[2:] - box[:2])
            twins = (second.labels == label) & (moved <= room) & (changed <= tolerance.score)
            if twins.any():
                twin = np.where(twins, moved, np.inf).argmin()
                gaps.append((moved[twin], changed[twin]))
            is_last = len(second) and abs(score - second.scores[-1]) <= tolerance.score
            count += bool(twins.any() or not is_last)
    pixels, score = np.max(gaps, axis=0).tolist() if gaps else (0.0, 0.0)
    return Agreement(count, len(gaps), pixels, score)
