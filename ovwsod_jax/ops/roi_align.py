"""Exact ROIAlign, as two products: out = A_y . F . A_x^T for each box and channel."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ovwsod_jax.ops.padding import zero_outside

_CHUNK_ELEMENTS = 1 << 22


def roi_align(
    features: Float[Array, "H W C"],
    boxes: Float[Array, "R 4"],
    *,
    stride: int,
    bins: int = 7,
    size: Int[Array, " 2"] | None = None,
) -> Float[Array, "R bins bins C"]:
    """Averages bilinear samples in each bin, as torchvision's `roi_align` does when aligned.

    A bin takes ceil(its side in cells) samples per axis, with no upper limit. `size` is the true
    (height, width) of a padded map. Boxes get no gradient.
    """
    height, width, channels = features.shape
    size = jnp.array([height, width]) if size is None else size
    features = zero_outside(features, size)
    cells = lax.stop_gradient(boxes) / stride - 0.5
    rows = _weights(cells[:, 1], cells[:, 3], bins, size[0], height).astype(features.dtype)
    columns = _weights(cells[:, 0], cells[:, 2], bins, size[1], width).astype(features.dtype)

    def pool(weights: tuple[Array, Array]) -> Array:
        strips = jnp.einsum("py,yxc->pxc", weights[0], features)
        return jnp.einsum("qx,pxc->pqc", weights[1], strips)

    # The strips are far larger than the result, so only a chunk of them exists at a time.
    chunk = max(_CHUNK_ELEMENTS // (bins * width * channels), 32)
    return lax.map(jax.checkpoint(pool), (rows, columns), batch_size=chunk)


def _weights(
    start: Float[Array, " R"], end: Float[Array, " R"], bins: int, size: Array, room: int
) -> Float[Array, "R bins room"]:
    """The share of each cell in each bin, on one axis.

    A bin's samples are evenly spaced, so those between two cells sum in closed form, and the
    work does not depend on how many there are.
    """
    side = ((end - start) / bins)[:, None, None]
    count = jnp.ceil(side)
    samples = jnp.maximum(count, 1)
    gap = jnp.where(count > 0, side / samples, 1)
    first = start[:, None, None] + jnp.arange(bins)[:, None] * side + gap / 2
    cell, last = jnp.arange(room), size - 1

    def before(x: Array | int) -> Array:
        return jnp.clip(jnp.ceil((x - first) / gap), 0, jnp.maximum(count, 0))

    def between(left: Array) -> tuple[Array, Array]:
        """How many samples lie in [left, left + 1), and the sum of their distances from left."""
        low, high = before(left), before(left + 1)
        return high - low, (high - low) * (first - left + gap * (low + high - 1) / 2)

    _, rising = between(cell - 1)
    number, falling = between(cell)
    # Samples up to one cell outside the map take the value of its edge.
    under = before(0) - before(-1)
    over = jnp.clip(jnp.floor((size - first) / gap) + 1, 0, jnp.maximum(count, 0)) - before(last)
    weight = jnp.where(cell == 0, under, rising) + jnp.where(cell == last, over, number - falling)
    return jnp.where(cell <= last, weight, 0) / samples
