"""Box measures in NumPy and float64, for the ragged work of preparation and evaluation."""

import numpy as np
from jaxtyping import Float, Num


def area(boxes: Num[np.ndarray, "*N 4"]) -> Num[np.ndarray, "*N"]:
    return np.prod(boxes[..., 2:] - boxes[..., :2], axis=-1)


def iou(a: Num[np.ndarray, "*#N 4"], b: Num[np.ndarray, "*#N 4"]) -> Float[np.ndarray, "*N"]:
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    common = np.prod(np.maximum(sides, 0), axis=-1)
    return common / np.where(common > 0, area(a) + area(b) - common, 1)
