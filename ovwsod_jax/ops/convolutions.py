"""Convolutions and pooling in the forms that suit XLA's CPU backend."""

import functools
import itertools

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ovwsod_jax.ops.swapping import swappable

# Winograd's F(4, 3): four outputs from six products, at these points and at infinity.
_POINTS, _TILE = np.array([0, 1, -1, 2, -0.5]), 4


@swappable
def pointwise(x: Float[Array, "*N C"], kernel: Float[Array, "C D"]) -> Float[Array, "*N D"]:
    """`x @ kernel`.

    For the kernel's gradient a CPU transposes a product's result, or a convolution's input. The
    form is chosen so that this is the narrower of the two.
    """

    def convolve(x: Array, kernel: Array) -> Array:
        rows, axes = x.reshape(-1, len(kernel)), ("NC", "IO", "NC")
        y = lax.conv_general_dilated(rows, kernel, (), (), dimension_numbers=axes)
        return y.reshape(*x.shape[:-1], -1)

    widens = kernel.shape[1] > kernel.shape[0]
    return (
        lax.platform_dependent(x, kernel, cpu=convolve, default=jnp.matmul)
        if widens
        else x @ kernel
    )


def region_conv(
    x: Float[Array, "P P R C"], kernel: Float[Array, "3 3 C D"], stride: int = 1
) -> Float[Array, "Q Q R D"]:
    """A 3x3 convolution of many tiny maps, padded by one. A CPU needs a third of the products."""

    def plain(x: Array, kernel: Array) -> Array:
        padding, axes = ((1, 1), (1, 1)), ("HWNC", "HWIO", "HWNC")
        return lax.conv_general_dilated(x, kernel, (stride, stride), padding, None, None, axes)

    if stride > 1 or x.dtype != jnp.float32:  # The transforms would magnify coarser rounding.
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


def _winograd(x: Array, kernel: Array) -> Array:
    inputs, taps, outputs = _transforms(len(x))
    products = jnp.tensordot(inputs, x, 2) @ jnp.tensordot(taps, kernel, 2)
    return jnp.tensordot(outputs, products, 1)


@functools.cache
def _transforms(side: int) -> tuple[np.ndarray, ...]:
    """Of the whole map, [T, P, P]; of the kernel, [T, 3, 3]; and back, [P, P, T]."""

    def powers(count: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])

    starts, reach = range(0, side, _TILE), _TILE + 2
    undo = np.linalg.inv(powers(reach)).T
    inputs = np.vstack([undo @ np.eye(reach, side, start - 1) for start in starts])
    taps = np.vstack([powers(3) for _ in starts])
    outputs = np.vstack([powers(_TILE) @ np.eye(_TILE, side, start) for start in starts])

    def both_axes(matrix: np.ndarray) -> np.ndarray:
        return np.kron(matrix, matrix).reshape(-1, *matrix.shape[1:] * 2).astype(np.float32)

    return both_axes(inputs), both_axes(taps), both_axes(outputs).transpose(1, 2, 0)
