"""Exact ROIAlign, as two products: out = A_y . F . A_x^T for each box and channel."""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ovwsod_jax.ops.padding import zero_outside

# The first product's result is far larger than the second's, so it is made a chunk at a time:
# small enough for a CPU's cache, or large enough to fill an accelerator.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 1 << 18, 1 << 27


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
    height, width, _ = features.shape
    size = jnp.array([height, width]) if size is None else size
    features = zero_outside(features, size)
    cells = lax.stop_gradient(boxes) / stride - 0.5
    rows = _weights(cells[:, 1], cells[:, 3], bins, size[0], height).astype(features.dtype)
    columns = _weights(cells[:, 0], cells[:, 2], bins, size[1], width).astype(features.dtype)
    return lax.platform_dependent(
        features,
        rows,
        columns,
        cpu=functools.partial(_products, elements=_CPU_CHUNK),
        default=functools.partial(_products, elements=_ACCELERATOR_CHUNK),
    )


def _products(
    features: Float[Array, "H W C"],
    rows: Float[Array, "R P H"],
    columns: Float[Array, "R P W"],
    elements: int,
) -> Float[Array, "R P P C"]:
    (height, width, channels), (count, bins, _) = features.shape, rows.shape

    def pool(weights: tuple[Array, Array]) -> Array:
        # Plain and batched matrix products in this order need no transposition.
        strips = weights[0].reshape(-1, height) @ features.reshape(height, -1)
        return jnp.repeat(weights[1], bins, axis=0) @ strips.reshape(-1, width, channels)

    chunk = max(elements // (bins * width * channels), 4)
    # A power of two usually divides the count, which spares padding it.
    chunk = min(1 << chunk.bit_length() - 1, max(count, 1))
    padding = ((0, -count % chunk), (0, 0), (0, 0))
    chunks = tuple(jnp.pad(w, padding).reshape(-1, chunk, *w.shape[1:]) for w in (rows, columns))
    return lax.map(pool, chunks).reshape(-1, bins, bins, channels)[:count]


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
