"""Rasterising polygons within boxes, pixel for pixel as COCO's API does."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

# COCO walks along each edge on a grid that is this many times finer than the pixels.
_FINE = 5


class Outline(NamedTuple):
    """An object's polygons one after another, each with its first vertex again at its end.

    Attributes:
      joined: Whether an edge leads on to the next vertex.
    """

    vertices: Float[Array, "V 2"]
    joined: Bool[Array, " V"]


def rasterise(outline: Outline, box: Float[Array, " 4"], side: int) -> Bool[Array, "side side"]:
    """The union of the polygons on a grid over `box`, of at most 31 cells a side.

    A column is held as the bits of one number. An edge that crosses it flips all from there down.
    """
    scaled = (outline.vertices - box[:2]) * (side / jnp.maximum(box[2:] - box[:2], 0.1))
    start = jnp.trunc(_FINE * scaled + 0.5)
    crosses, row = _crossings(start, jnp.roll(start, -1, axis=0), side)
    joined = outline.joined[:, None]
    flips = jnp.where(joined & crosses, -1 << jnp.clip(row, 0, side).astype(jnp.int32), 0)
    # A bit that any polygon sets is set at the end of the first such polygon, and only then.
    filled = jnp.where(joined, 0, lax.associative_scan(jnp.bitwise_xor, flips))
    return (filled[:, None] >> jnp.arange(side)[:, None] & 1).any(axis=0)


def _crossings(
    start: Float[Array, "V 2"], end: Float[Array, "V 2"], side: int
) -> tuple[Bool[Array, "V side"], Float[Array, "V side"]]:
    """Whether each edge crosses the middle of each column, and the first row below that."""

    def quotient(a: Array, b: Array | int) -> Array:
        """a // b for whole numbers, even where division is approximate."""
        return jnp.floor((a + 0.5) / jnp.maximum(b, 1))

    dx, dy = jnp.abs(end - start).T[..., None]
    backwards = jnp.where(dx >= dy, start[:, :1] > end[:, :1], start[:, 1:] > end[:, 1:])
    (x1, y1), (x2, y2) = (
        jnp.where(backwards, a, b).T[..., None] for a, b in ((end, start), (start, end))
    )
    x = _FINE * jnp.arange(side) + _FINE // 2
    # The upper of the walk's two points on either side of the crossing.
    shallow = quotient(2 * (x - x1 + (y2 < y1)) * (y2 - y1) + dx, 2 * dx)
    steep = quotient(jnp.abs(2 * (x - x1) + 1) * dy - (x2 > x1), 2 * dx)
    y = y1 + jnp.where(dx >= dy, shallow, steep)
    return (x1 <= x) != (x2 <= x), quotient(y + _FINE // 2, _FINE)
