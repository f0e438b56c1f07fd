"""Exact ROIAlign, as two products: out = A_y . F . A_x^T for each box and channel."""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ovwsod_jax.ops.bands import banded_products
from ovwsod_jax.ops.boxes import area
from ovwsod_jax.ops.padding import zero_outside
from ovwsod_jax.ops.swapping import swappable

# The first product's result is far larger than the second's, so it is made a chunk at a time:
# small enough for a CPU's cache, or large enough to fill an accelerator.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 1 << 18, 1 << 27
# The result jumps where a bin gains a sample, and where a sample leaves the map. Integer boxes land
# exactly there, and without this slack, in cells, the compiler's rounding would pick the side.
SLACK = 2e-5


@swappable
def roi_align(
    features: Float[Array, "H W C"],
    boxes: Float[Array, "R 4"],
    *,
    stride: int,
    bins: int = 7,
    step: int = 1,
    size: Int[Array, " 2"] | None = None,
    chunk: int = 0,
) -> Float[Array, "R P P C"]:
    """Averages bilinear samples in each bin, as torchvision's `roi_align` does when aligned.

    A bin takes ceil(its side in cells) samples per axis, with no upper limit. `size` is the true
    (height, width) of a padded map. Only every `step`-th bin of each axis is computed. Boxes get
    no gradient. With `chunk`, any platform takes dense products of that many at a time.
    """
    height, width, channels = features.shape
    size = jnp.array([height, width]) if size is None else size
    features = zero_outside(features, size)
    cells = lax.stop_gradient(boxes) / stride - 0.5
    rows = _weights(cells[:, 1], cells[:, 3], bins, size[0], height)[:, ::step]
    columns = _weights(cells[:, 0], cells[:, 2], bins, size[1], width)[:, ::step]
    inputs = features, rows.astype(features.dtype), columns.astype(features.dtype)
    if chunk:
        return _products(*inputs, chunk)

    def within(elements: int) -> Callable[..., Array]:
        most = max(elements // (rows.shape[1] * width * channels), 4)
        # A power of two usually divides the count, which spares padding it.
        return functools.partial(_products, chunk=1 << most.bit_length() - 1)

    on_cpu = banded_products if bins > 1 and len(boxes) else within(_CPU_CHUNK)
    return lax.platform_dependent(*inputs, cpu=on_cpu, default=within(_ACCELERATOR_CHUNK))


def pyramid_roi_align(
    levels: Sequence[Float[Array, "_ _ C"]],
    boxes: Float[Array, "R 4"],
    *,
    stride: int,
    bins: int,
    size: Int[Array, " 2"],
) -> Float[Array, "R P P C"]:
    """Pools each box from one level: that of stride 16 if its side is 224 to 448, and so on.

    `stride` and `size` are those of the first level. Each further one halves the size.
    """
    starts = jnp.array([14 * stride << i for i in range(1, len(levels))])
    own = jnp.sum(jnp.sqrt(area(boxes))[:, None] >= starts, axis=1, keepdims=True)
    # An empty box pools zeros.
    pooled = (
        roi_align(x, jnp.where(own == i, boxes, 0), stride=stride << i, bins=bins, size=size >> i)
        for i, x in enumerate(levels)
    )
    return functools.reduce(jnp.add, pooled)


def _products(
    features: Float[Array, "H W C"],
    rows: Float[Array, "R P H"],
    columns: Float[Array, "R P W"],
    chunk: int,
) -> Float[Array, "R P P C"]:
    (height, width, channels), (count, bins, _) = features.shape, rows.shape

    def pool(weights: tuple[Array, Array]) -> Array:
        # Plain and batched matrix products in this order need no transposition.
        strips = weights[0].reshape(-1, height) @ features.reshape(height, -1)
        return jnp.repeat(weights[1], bins, axis=0) @ strips.reshape(-1, width, channels)

    chunk = min(chunk, max(count, 1))
    padding = ((0, -count % chunk), (0, 0), (0, 0))
    chunks = tuple(jnp.pad(w, padding).reshape(-1, chunk, *w.shape[1:]) for w in (rows, columns))
    return lax.map(pool, chunks).reshape(-1, bins, bins, channels)[:count]


def _weights(
    start: Float[Array, " R"], end: Float[Array, " R"], bins: int, size: Array, room: int
) -> Float[Array, "R bins room"]:
    """The share of each cell in each bin, on one axis.

    A bin's samples are more than half a cell apart, so only the five around a cell can reach it,
    and the work does not depend on how many there are.
    """
    side = ((end - start) / bins)[:, None, None]
    count = jnp.ceil(side - SLACK * (side > 0.5))
    samples = jnp.maximum(count, 1)
    gap = jnp.where(count > 0, side / samples, 1)
    first = start[:, None, None] + jnp.arange(bins)[:, None] * side + gap / 2
    cell = jnp.arange(room)
    # Any offset below 1 gives the same sum. An irrational one is never on the edge of the floor.
    near = jnp.clip(jnp.floor((cell - first) / gap + 2**-0.5), 0, samples - 1)

    def share(i: Array) -> Array:
        x = first + i * gap
        # Samples up to one cell outside the map take the value of its edge.
        counted = (i >= 0) & (i < count) & (x >= -1 - SLACK) & (x <= size + SLACK)
        return jnp.where(counted, jnp.maximum(1 - jnp.abs(jnp.clip(x, 0, size - 1) - cell), 0), 0)

    return sum(share(near + i) for i in range(-2, 3)) / samples
