"""Pooling by weights that are zero outside a narrow band, for a CPU: only the band is read.

Boxes of like size go together. Each turn of their loop reads 2x2 cells for every bin.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Float, Int

_BOXES_AT_ONCE, _SIDE = 8, 2
# XLA would copy updates of any other shape.
_ROWS = lax.ScatterDimensionNumbers((1, 2), (), (0,))

# (sum, each bin's cells as rows of the flat map, their weights) -> sum
_Add = Callable[[Array, Int[Array, "4 bins"], Float[Array, "4 bins 1"]], Array]


# Under a plain vmap, each turn of a loop would copy its whole sum.
@jax.jit
@sequential_vmap
def _gather(features: Array, rows: Array, columns: Array) -> Array:
    bands, flat = _Bands(rows, columns), features.reshape(-1, features.shape[2])
    shape = rows.shape[1], columns.shape[1], flat.shape[1]

    def add(total: Array, cells: Array, weights: Array) -> Array:
        found = (by * flat.at[own].get(mode="clip") for own, by in zip(cells, weights, strict=True))
        return sum(found, total)

    def pool(pooled: Array, boxes: Array) -> tuple[Array, None]:
        zeros = jnp.zeros_like(flat, "f4", (len(boxes) * shape[0] * shape[1], shape[2]))
        own = bands.sum(boxes, add, zeros).reshape(-1, *shape)
        return pooled.at[boxes].set(own.astype(flat.dtype), mode="drop"), None

    return lax.scan(pool, jnp.zeros_like(flat, shape=(len(rows), *shape)), bands.groups)[0]


@jax.jit
@sequential_vmap
def _scatter(grad: Array, rows: Array, columns: Array) -> Array:
    bands, (height, width) = _Bands(rows, columns), (rows.shape[2], columns.shape[2])

    def spread(total: Array, boxes: Array) -> tuple[Array, None]:
        own = _take(grad, boxes).reshape(-1, 1, grad.shape[3])

        def add(total: Array, cells: Array, weights: Array) -> Array:
            for rows, by in zip(cells, weights, strict=True):
                total = lax.scatter_add(total, rows[:, None], by[:, None] * own, _ROWS)
            return total

        return bands.sum(boxes, add, total), None

    total = jnp.zeros_like(grad, "f4", (height * width, grad.shape[3]))
    return lax.scan(spread, total, bands.groups)[0].reshape(height, width, -1).astype(grad.dtype)


@jax.custom_vjp
def banded_products(
    features: Float[Array, "H W C"], rows: Float[Array, "R P H"], columns: Float[Array, "R P W"]
) -> Float[Array, "R P P C"]:
    """rows . features . columns^T for each box and channel. The weights get no gradient."""
    return _gather(features, rows, columns)


def _forward(features: Array, *weights: Array) -> tuple[Array, tuple[Array, ...]]:
    return banded_products(features, *weights), weights


banded_products.defvjp(_forward, lambda weights, grad: (_scatter(grad, *weights), None, None))


class _Bands:
    """`groups` holds the indices of all boxes, filled up with one that is out of range."""

    def __init__(self, rows: Array, columns: Array) -> None:
        self._weights = rows.astype(jnp.float32), columns.astype(jnp.float32)
        self._starts, self._turns = zip(_band(rows), _band(columns), strict=True)
        order, spare = jnp.lexsort(self._turns), -len(rows) % _BOXES_AT_ONCE
        order = jnp.pad(order, (0, spare), constant_values=len(rows))
        self.groups = order.reshape(-1, _BOXES_AT_ONCE)

    def sum(self, boxes: Int[Array, " n"], add: _Add, total: Array) -> Array:
        """Adds every cell in the bands of some boxes to `total`."""
        down, across = (_take(turns, boxes).max() for turns in self._turns)
        rows, columns = (_take(weights, boxes) for weights in self._weights)
        top, left = (_take(starts, boxes)[..., None] + jnp.arange(_SIDE) for starts in self._starts)

        def turn(number: Array, total: Array) -> Array:
            y, x = top + lax.div(number, across) * _SIDE, left + lax.rem(number, across) * _SIDE
            cells = _pairs(jnp.add, y * columns.shape[2], x)
            weights = _pairs(jnp.multiply, _at(rows, y), _at(columns, x))
            return add(total, *lax.optimization_barrier((cells, weights[..., None])))

        return lax.fori_loop(0, down * across, turn, total)


def _band(weights: Float[Array, "R P L"]) -> tuple[Int[Array, "R P"], Int[Array, " R"]]:
    """Where each bin's band starts, and how many turns cover a box's widest."""
    start = jnp.argmax(weights != 0, axis=2)
    end = jnp.where(weights != 0, jnp.arange(weights.shape[2]) + 1, 0).max(axis=2)
    return start, -(-(end - start).max(axis=1) // _SIDE)


def _pairs(join: Callable, y: Float[Array, "n P 2"], x: Float[Array, "n P 2"]) -> Array:
    y, x = jnp.moveaxis(y, 2, 0), jnp.moveaxis(x, 2, 0)
    return join(y[:, None, :, :, None], x[:, :, None]).reshape(_SIDE**2, -1)


def _take(x: Array, boxes: Array) -> Array:
    return jnp.take(x, boxes, axis=0, fill_value=0)


def _at(weights: Array, cells: Array) -> Array:
    return jnp.take_along_axis(weights, cells, axis=2, fill_value=0)
