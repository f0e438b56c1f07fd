"""Boxes as (x1, y1, x2, y2), 0-based, with width x2 - x1. Sizes are (height, width)."""

import math
from fractions import Fraction
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Num

_MAX_LOG_RATIO = math.log(1000 / 16)


class Overlap(NamedTuple):
    """An IoU kept as a fraction.

    Integer boxes land exactly on thresholds such as 0.1, and accelerators divide only
    approximately, so the comparisons cross-multiply instead.
    """

    intersection: Float[Array, "*shape"]
    union: Float[Array, "*shape"]

    def iou(self) -> Float[Array, "*shape"]:
        return self.intersection / self.union

    def above(self, threshold: float) -> Bool[Array, "*shape"]:
        return jnp.greater(*self._cross(threshold))

    def at_least(self, threshold: float) -> Bool[Array, "*shape"]:
        return jnp.greater_equal(*self._cross(threshold))

    def _cross(self, threshold: float) -> tuple[Array, Array]:
        ratio = Fraction(threshold).limit_denominator(1 << 24)
        return self.intersection * ratio.denominator, self.union * ratio.numerator


def area(boxes: Float[Array, "*N 4"]) -> Float[Array, "*N"]:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def overlap(a: Float[Array, "*#N 4"], b: Float[Array, "*#N 4"]) -> Overlap:
    """The overlap of boxes whose leading axes broadcast. Empty boxes have an IoU of 0."""
    width = jnp.minimum(a[..., 2], b[..., 2]) - jnp.maximum(a[..., 0], b[..., 0])
    height = jnp.minimum(a[..., 3], b[..., 3]) - jnp.maximum(a[..., 1], b[..., 1])
    common = jnp.maximum(width, 0) * jnp.maximum(height, 0)
    return Overlap(common, jnp.where(common > 0, area(a) + area(b) - common, 1))


def clip(boxes: Float[Array, "*N 4"], size: Num[Array, " 2"]) -> Float[Array, "*N 4"]:
    return jnp.clip(boxes, 0, jnp.tile(size[::-1], 2).astype(boxes.dtype))


def encode(
    source: Float[Array, "*#N 4"], target: Float[Array, "*#N 4"], weights: tuple[float, float]
) -> Float[Array, "*N 4"]:
    """The R-CNN deltas that move `source` onto `target`; `weights` scale (shift, log size)."""
    centre, size = _centre_and_size(source)
    target_centre, target_size = _centre_and_size(target)
    shift = weights[0] * (target_centre - centre) / size
    return jnp.concatenate([shift, weights[1] * jnp.log(target_size / size)], axis=-1)


def decode(
    source: Float[Array, "*#N 4"], deltas: Float[Array, "*#N 4"], weights: tuple[float, float]
) -> Float[Array, "*N 4"]:
    """Inverts `encode`, letting a side grow by at most 1000/16."""
    centre, size = _centre_and_size(source)
    centre = centre + deltas[..., :2] / weights[0] * size
    size = size * jnp.exp(jnp.minimum(deltas[..., 2:] / weights[1], _MAX_LOG_RATIO))
    return jnp.concatenate([centre - size / 2, centre + size / 2], axis=-1)


def _centre_and_size(boxes: Array) -> tuple[Array, Array]:
    size = boxes[..., 2:] - boxes[..., :2]
    return boxes[..., :2] + size / 2, size
