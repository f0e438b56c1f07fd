"""Exact ROIPool, by look-ups in tables of window maxima.

Any range of w to 2w cells is the union of two windows of w cells. With a table of maxima for
each pair of window sides (1, 3, 7, 15, ...), a bin of any size is the maximum of four rows.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from ovwsod_jax.ops.swapping import swappable

# Cells are either values, or (value, position) pairs when the gradient needs to know the winner.
Cells = Any
Merge = Callable[[Cells, Cells], Cells]


@swappable
def roi_pool(
    features: Float[Array, "H W C"],
    boxes: Float[Array, "R 4"],
    *,
    stride: int,
    bins: int = 7,
    size: Int[Array, " 2"] | None = None,
) -> Float[Array, "R bins bins C"]:
    """Max-pools each box as torchvision's `roi_pool` does, bit for bit. Empty bins give 0.

    `size` is the true (height, width) of a padded map. The gradient of a bin goes wholly to its
    first maximal cell in row-major order; boxes get none.
    """
    height, width = features.shape[:2]
    size = jnp.array([height, width]) if size is None else size
    scaled = boxes / stride
    cells = (jnp.sign(scaled) * jnp.floor(jnp.abs(scaled) + 0.5)).astype(jnp.int32)
    rows = _bin_edges(cells[:, 1], cells[:, 3], bins, size[0], height)
    columns = _bin_edges(cells[:, 0], cells[:, 2], bins, size[1], width)
    return _pool(features, rows, columns)


def _bin_edges(first: Array, last: Array, bins: int, size: Array, room: int) -> Array:
    """The [start, end) of each bin on one axis, as [2, R, bins]."""
    count = jnp.maximum(last - first + 1, 1)[:, None]
    i = jnp.arange(bins)
    start, end = i * count // bins, -(-(i + 1) * count // bins)
    # torchvision multiplies by a float32 count / bins, which moves an edge for a few counts.
    # Accelerators divide differently, so those edges are worked out here, ahead of time.
    counts = np.arange(max(4 * room, 1024))[:, None]
    edges = np.arange(bins + 1, dtype=np.float32) * (counts.astype(np.float32) / np.float32(bins))
    table = np.stack([np.floor(edges[:, :-1]), np.ceil(edges[:, 1:])]).astype(np.int32)
    rounded = jnp.take(table, count[:, 0], axis=1, mode="clip")
    offsets = jnp.where(count < len(counts), rounded, jnp.stack([start, end]))
    return jnp.clip(first[:, None] + offsets, 0, size)


@jax.custom_vjp
def _pool(features: Array, rows: Array, columns: Array) -> Array:
    best = _reduce_bins(features, rows, columns, jnp.maximum)
    return jnp.where(_filled(rows, columns), best, 0)


def _pool_forward(*inputs: Array) -> tuple[Array, tuple[Array, ...]]:
    return _pool(*inputs), inputs


def _pool_backward(inputs: tuple[Array, ...], grad: Array) -> tuple[Array, None, None]:
    features, rows, columns = inputs
    position = jnp.arange(features.size).reshape(features.shape)
    _, winner = _reduce_bins((features, position), rows, columns, _first_maximum)
    grad = jnp.where(_filled(rows, columns), grad, 0).astype(jnp.float32)
    total = jnp.zeros(features.size).at[winner].add(grad)
    return total.reshape(features.shape).astype(features.dtype), None, None


_pool.defvjp(_pool_forward, _pool_backward)


def _first_maximum(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
    wins = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
    return jnp.where(wins, a[0], b[0]), jnp.where(wins, a[1], b[1])


def _filled(rows: Array, columns: Array) -> Array:
    return ((rows[1] > rows[0])[:, :, None] & (columns[1] > columns[0])[:, None, :])[..., None]


def _reduce_bins(cells: Cells, rows: Array, columns: Array, merge: Merge) -> Cells:
    """Merges the cells of every bin. An empty bin holds an arbitrary cell."""
    height, width, channels = jax.tree.leaves(cells)[0].shape
    tall, wide = _windows(height, rows.shape[-1]), _windows(width, columns.shape[-1])
    tables = [
        table for strip in _widen(cells, tall, 0, merge) for table in _widen(strip, wide, 1, merge)
    ]
    stacked = jax.tree.map(lambda *each: jnp.stack(each).reshape(-1, channels), *tables)

    def look_up(down: Array | int, across: Array | int) -> Cells:
        row_level, ys = _cover(rows, tall, down)
        column_level, xs = _cover(columns, wide, across)
        top = row_level * len(wide) * height * width
        left = column_level * height * width
        corners = [(top + y * width)[:, :, None] + (left + x)[:, None] for y in ys for x in xs]
        found = [jax.tree.map(lambda t, i=i: t.at[i].get(mode="clip"), stacked) for i in corners]
        return functools.reduce(merge, found)

    # Only a box much larger than the map has bins that need more than one round of look-ups.
    down = jnp.max(rows[1] - rows[0] - 1, initial=0) // (2 * tall[-1]) + 1
    across = jnp.max(columns[1] - columns[0] - 1, initial=0) // (2 * wide[-1]) + 1
    return lax.fori_loop(
        1, down * across, lambda i, best: merge(best, look_up(*divmod(i, across))), look_up(0, 0)
    )


def _windows(side: int, bins: int) -> list[int]:
    """Window sides that cover every bin of a box as large as the map."""
    sides = [1]
    while 2 * sides[-1] < min(side, -(-(side + 2) // bins) + 1):
        sides.append(2 * sides[-1] + 1)
    return sides


def _widen(cells: Cells, windows: list[int], axis: int, merge: Merge) -> list[Cells]:
    """One table per window: entry i merges cells i to i + window - 1 along `axis`."""

    def shift(table: Cells, by: int) -> Cells:
        padding = [(-by, by, 0) if i == axis else (0, 0, 0) for i in range(3)]
        return jax.tree.map(lambda x: lax.pad(x, jnp.zeros((), x.dtype), padding), table)

    tables = [cells]
    for window in windows[:-1]:
        last = tables[-1]
        tables.append(merge(merge(last, shift(last, window)), shift(last, window + 1)))
    return tables


def _cover(edges: Array, windows: list[int], piece: Array | int) -> tuple[Array, list[Array]]:
    """The table, and the starts of two windows, that cover the given piece of each bin."""
    reach = 2 * windows[-1]
    start = jnp.minimum(edges[0] + piece * reach, jnp.maximum(edges[1] - 1, edges[0]))
    length = jnp.clip(edges[1] - start, 1, reach)
    level = jnp.sum(length[..., None] >= jnp.array(windows), axis=-1) - 1
    return level, [start, start + length - (2 << level) + 1]
