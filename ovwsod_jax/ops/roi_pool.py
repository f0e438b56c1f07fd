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
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Float, Int

from ovwsod_jax.ops.compiling import written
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
    return written(_pool(features, rows, columns))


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


# A large image's tables take gigabytes, so a batch makes them in turn.
@sequential_vmap
def _maxima(features: Array, rows: Array, columns: Array) -> Array:
    tables = _Tables(features.shape, rows, columns)
    best = tables.reduce(tables.build(features, jnp.maximum), jnp.maximum)
    return jnp.where(_filled(rows, columns), best, 0)


@sequential_vmap
def _gradient(features: Array, rows: Array, columns: Array, grad: Array) -> Array:
    """The gradient goes back the way that the maximum came, so it is scattered in whole rows."""
    tables = _Tables(features.shape, rows, columns)
    position = jnp.arange(features.size).reshape(features.shape)
    values, pull, positions = jax.vjp(
        lambda x: tables.build((x, position), _first_maximum), features.astype("f4"), has_aux=True
    )
    _, winner = tables.reduce((values, positions), _first_maximum)

    def spread(turn: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        total, left = state
        for index in tables.corners(turn):
            wins = positions.at[index].get(mode="clip") == winner
            total, left = total.at[index].add(jnp.where(wins, left, 0)), jnp.where(wins, 0, left)
        return total, left

    grad = jnp.where(_filled(rows, columns), grad, 0).astype(jnp.float32)
    total, _ = lax.fori_loop(0, tables.turns, spread, (jnp.zeros_like(values), grad))
    return pull(total)[0].astype(features.dtype)


_pool = jax.custom_vjp(lambda features, rows, columns: _maxima(features, rows, columns))
_pool.defvjp(
    lambda *inputs: (_pool(*inputs), inputs),
    lambda inputs, grad: (_gradient(*inputs, grad), None, None),
)


def _first_maximum(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
    wins = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
    return jnp.where(wins, a[0], b[0]), jnp.where(wins, a[1], b[1])


def _filled(rows: Array, columns: Array) -> Array:
    return ((rows[1] > rows[0])[:, :, None] & (columns[1] > columns[0])[:, None, :])[..., None]


class _Tables:
    """The tables of a map of `shape`, stacked as rows of channels, and where some bins look."""

    def __init__(self, shape: tuple[int, ...], rows: Array, columns: Array) -> None:
        self._shape, self._rows, self._columns = shape, rows, columns
        self._tall = _windows(shape[0], rows.shape[-1])
        self._wide = _windows(shape[1], columns.shape[-1])
        # Only a box much larger than the map has bins that need more than one turn of look-ups.
        down = jnp.max(rows[1] - rows[0] - 1, initial=0) // (2 * self._tall[-1]) + 1
        self._across = jnp.max(columns[1] - columns[0] - 1, initial=0) // (2 * self._wide[-1]) + 1
        self.turns = down * self._across

    def build(self, cells: Cells, merge: Merge) -> Cells:
        strips = _widen(cells, self._tall, 0, merge)
        # In turn, or all tables would be held twice while they are stacked.
        tables = lax.map(lambda strip: _widen(strip, self._wide, 1, merge), strips)
        return jax.tree.map(lambda x: x.reshape(-1, self._shape[2]), tables)

    def corners(self, turn: Array | int) -> list[Int[Array, "R bins bins"]]:
        (height, width, _), (down, across) = self._shape, divmod(turn, self._across)
        row_level, ys = _cover(self._rows, self._tall, down)
        column_level, xs = _cover(self._columns, self._wide, across)
        top, left = row_level * len(self._wide) * height * width, column_level * height * width
        return [(top + y * width)[:, :, None] + (left + x)[:, None] for y in ys for x in xs]

    def reduce(self, stacked: Cells, merge: Merge) -> Cells:
        """Merges the cells of every bin. An empty bin holds an arbitrary cell."""

        def look_up(turn: Array | int) -> Cells:
            found = [
                jax.tree.map(lambda t, i=i: t.at[i].get(mode="clip"), stacked)
                for i in self.corners(turn)
            ]
            return functools.reduce(merge, found)

        return lax.fori_loop(1, self.turns, lambda i, best: merge(best, look_up(i)), look_up(0))


def _windows(side: int, bins: int) -> list[int]:
    """Window sides that cover every bin of a box as large as the map."""
    sides = [1]
    while 2 * sides[-1] < min(side, -(-(side + 2) // bins) + 1):
        sides.append(2 * sides[-1] + 1)
    return sides


def _widen(cells: Cells, windows: list[int], axis: int, merge: Merge) -> Cells:
    """A stack of one table per window: entry i merges cells i to i + window - 1 along `axis`."""

    def shift(table: Cells, by: int) -> Cells:
        padding = [(-by, by, 0) if i == axis else (0, 0, 0) for i in range(3)]
        return jax.tree.map(lambda x: lax.pad(x, jnp.zeros((), x.dtype), padding), table)

    tables = [cells]
    for window in windows[:-1]:
        last = tables[-1]
        tables.append(merge(merge(last, shift(last, window)), shift(last, window + 1)))
    return jax.tree.map(lambda *each: jnp.stack(each), *tables)


def _cover(edges: Array, windows: list[int], piece: Array | int) -> tuple[Array, list[Array]]:
    """The table, and the starts of two windows, that cover the given piece of each bin."""
    reach = 2 * windows[-1]
    start = jnp.minimum(edges[0] + piece * reach, jnp.maximum(edges[1] - 1, edges[0]))
    length = jnp.clip(edges[1] - start, 1, reach)
    level = jnp.sum(length[..., None] >= jnp.array(windows), axis=-1) - 1
    return level, [start, start + length - (2 << level) + 1]
