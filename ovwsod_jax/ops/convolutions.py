"""Convolutions and pooling in the forms that suit XLA's CPU backend."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ovwsod_jax.ops.compiling import written
from ovwsod_jax.ops.swapping import swappable

# Winograd's F(4, 3): four outputs from six products, at these points and at infinity.
# It is for float32 alone, since it would magnify coarser rounding.
_POINTS, _TILE = np.array([0, 1, -1, 2, -0.5]), 4
# With fewer, its transforms cost what it saves.
_FEWEST_CHANNELS = 256


@swappable
def pointwise(x: Float[Array, "*N C"], kernel: Float[Array, "C D"]) -> Float[Array, "*N D"]:
    """`x @ kernel`. The kernel's gradient transposes the result's, which matters if it is wide."""
    return written(x @ kernel) if kernel.shape[1] > kernel.shape[0] else x @ kernel


@swappable
def convolve(
    x: Float[Array, "N H W C"],
    kernel: Float[Array, "K K C D"],
    strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    *,
    rhs_dilation: Sequence[int],
    **options: Any,
) -> Float[Array, "N h w D"]:
    """`lax.conv_general_dilated`, channels last. A CPU needs a quarter of a 3x3 one's products."""

    def plain(x: Array, kernel: Array) -> Array:
        return lax.conv_general_dilated(
            x, kernel, strides, padding, rhs_dilation=rhs_dilation, **options
        )

    gap = rhs_dilation[0]
    keeps_size = {*strides} == {1} and {*rhs_dilation, *np.ravel(padding)} == {gap}
    wide = kernel.shape[:2] == (3, 3) and min(kernel.shape[2:]) >= _FEWEST_CHANNELS
    if not (keeps_size and wide and x.dtype == jnp.float32):
        return plain(x, kernel)
    tiled = jax.vmap(functools.partial(_in_tiles, gap=gap), (0, None))
    return lax.platform_dependent(x, kernel, cpu=tiled, default=plain)


def region_conv(
    x: Float[Array, "P P R C"], kernel: Float[Array, "3 3 C D"], stride: int = 1
) -> Float[Array, "Q Q R D"]:
    """A 3x3 convolution of many tiny maps, padded by one. A CPU needs a third of the products."""

    def plain(x: Array, kernel: Array) -> Array:
        padding, axes = ((1, 1), (1, 1)), ("HWNC", "HWIO", "HWNC")
        return lax.conv_general_dilated(x, kernel, (stride, stride), padding, None, None, axes)

    if stride > 1 or x.dtype != jnp.float32:
        return plain(x, kernel)
    return lax.platform_dependent(x, kernel, cpu=_winograd, default=plain)


@swappable
def max_pool(
    x: Float[Array, "H W C"], side: int, stride: int, pad: int = 0
) -> Float[Array, "h w C"]:
    """An incomplete last window is dropped. The gradient goes to a window's first maximum."""

    def windowed(x: Array) -> Array:
        return nn.max_pool(x, (side, side), (stride, stride), ((pad, pad),) * 2)

    def sliced(x: Array) -> Array:
        # On a CPU, jax 0.10 fuses a window reduction with a residual block, and gets it wrong.
        x = jnp.pad(x, ((pad, pad), (pad, pad), (0, 0)), constant_values=-jnp.inf)
        height, width = (length - side + 1 for length in x.shape[:2])
        corners = itertools.product(range(side), repeat=2)
        cells = (x[i : i + height : stride, j : j + width : stride] for i, j in corners)
        return functools.reduce(lambda a, b: jnp.where(b > a, b, a), cells)

    return lax.platform_dependent(x, cpu=sliced, default=windowed)


def _in_tiles(x: Float[Array, "H W C"], kernel: Array, gap: int) -> Float[Array, "H W D"]:
    """A kernel whose taps are `gap` apart sees that many interleaved maps on each axis."""
    (height, width, channels), span = x.shape, _TILE * gap
    x = jnp.pad(x, ((gap, gap + -height % span), (gap, gap + -width % span), (0, 0)))
    taps = gap * jnp.arange(_TILE + 2)[:, None]
    rows, columns = (
        taps + (jnp.arange(0, side, span)[:, None] + jnp.arange(gap)).ravel()
        for side in (height, width)
    )
    cells = (rows[:, None, :, None] * x.shape[1] + columns[:, None]).reshape(
        len(taps), len(taps), -1
    )
    y = _winograd(x.reshape(-1, channels).at[cells].get(mode="clip"), kernel, pad=0)
    y = y.reshape(_TILE, _TILE, -1, gap, -(-width // span), gap, y.shape[-1])
    y = y.transpose(2, 0, 3, 4, 1, 5, 6).reshape(x.shape[0] - 2 * gap, -1, y.shape[-1])
    return y[:height, :width]


def _winograd(x: Float[Array, "P P R C"], kernel: Array, pad: int = 1) -> Float[Array, "Q Q R D"]:
    inputs, taps, outputs = _transforms(len(x), pad)
    products = jnp.tensordot(inputs, lax.optimization_barrier(x), 2) @ jnp.tensordot(
        taps, kernel, 2
    )
    return lax.optimization_barrier(jnp.tensordot(outputs, products, 1))


@functools.cache
def _transforms(side: int, pad: int) -> tuple[np.ndarray, ...]:
    """Of the whole map, [T, P, P]; of the kernel, [T, 3, 3]; and back, [Q, Q, T]."""

    def powers(count: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])

    kept, reach = side + 2 * pad - 2, _TILE + 2
    starts = range(0, kept, _TILE)
    undo = np.linalg.inv(powers(reach)).T
    inputs = np.vstack([undo @ np.eye(reach, side, start - pad) for start in starts])
    taps = np.vstack([powers(3) for _ in starts])
    outputs = np.vstack([powers(_TILE) @ np.eye(_TILE, kept, start) for start in starts])

    def both_axes(matrix: np.ndarray) -> np.ndarray:
        return np.kron(matrix, matrix).reshape(-1, *matrix.shape[1:] * 2).astype(np.float32)

    return both_axes(inputs), both_axes(taps), both_axes(outputs).transpose(1, 2, 0)
