"""Boxes in NumPy, for the ragged work of preparation and evaluation."""

import numpy as np
from jaxtyping import Float, Num
from numpy.typing import ArrayLike


def area(boxes: Num[np.ndarray, "*N 4"]) -> Num[np.ndarray, "*N"]:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def common(a: Num[np.ndarray, "*#N 4"], b: Num[np.ndarray, "*#N 4"]) -> Num[np.ndarray, "*N"]:
    """The area that both cover."""
    width = np.minimum(a[..., 2], b[..., 2]) - np.maximum(a[..., 0], b[..., 0])
    height = np.minimum(a[..., 3], b[..., 3]) - np.maximum(a[..., 1], b[..., 1])
    return np.maximum(width, 0) * np.maximum(height, 0)


def iou(a: Num[np.ndarray, "*#N 4"], b: Num[np.ndarray, "*#N 4"]) -> Float[np.ndarray, "*N"]:
    both = common(a, b)
    return both / np.where(both > 0, area(a) + area(b) - both, 1)


def mirror(boxes: Float[np.ndarray, "*N 4"], width: int) -> Float[np.ndarray, "*N 4"]:
    x1, y1, x2, y2 = np.moveaxis(boxes, -1, 0)
    return np.stack([width - x2, y1, width - x1, y2], axis=-1)


def rescale(
    boxes: Num[np.ndarray, "*N 4"], size: ArrayLike, new_size: ArrayLike
) -> Float[np.ndarray, "*N 4"]:
    """From an image of one (height, width) to the same image at another, in float32."""
    factors = np.asarray(new_size) / np.asarray(size)
    return boxes.astype(np.float32) * np.tile(factors[::-1], 2).astype(np.float32)
