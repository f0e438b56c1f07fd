"""A product that skips most rows of padding, within one compiled program."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import CustomVJPPrimal
from jaxtyping import Array, Bool, Float

# Rows are taken in this many parts, so on average half a part is padding.
PARTS = 16


@jax.custom_vjp
def packed_product(
    x: Float[Array, "N K"], kernel: Float[Array, "K D"], valid: Bool[Array, " N"]
) -> Float[Array, "N D"]:
    """`x @ kernel` in the valid rows. Each other row is either that or zero.

    Under `jax.vmap` it saves nothing, so give it the rows of all images at once.
    """

    def product(rows: Array) -> Array:
        return jnp.pad(rows @ kernel, ((0, len(x) - len(rows)), (0, 0)))

    return _on_packed(product, valid, x)[jnp.argsort(_order(valid))]


def _forward(x: CustomVJPPrimal, kernel: CustomVJPPrimal, valid: CustomVJPPrimal) -> tuple:
    """The kernel is kept only if `x` needs a gradient, which on a frozen backbone it does not."""
    kept = x.value, kernel.value if x.perturbed else None, valid.value
    return packed_product(x.value, kernel.value, valid.value), kept


def _backward(kept: tuple, grad: Array) -> tuple[Array | None, Array, None]:
    x, kernel, valid = kept
    of_kernel = _on_packed(lambda rows, grads: rows.T @ grads, valid, x, grad)
    return None if kernel is None else packed_product(grad, kernel.T, valid), of_kernel, None


packed_product.defvjp(_forward, _backward, symbolic_zeros=True)


def _on_packed(function: Callable[..., Array], valid: Array, *arrays: Array) -> Array:
    """`function` of the valid rows of `arrays`, and as many others as fill the last part."""
    order, part = _order(valid), -(-len(valid) // PARTS)

    def first(count: int) -> Array:
        return function(*(x[order[:count]] for x in arrays))

    choices = [functools.partial(first, start + part) for start in range(0, len(valid), part)]
    return lax.switch((valid.sum() - 1) // part, choices)


def _order(valid: Array) -> Array:
    return jnp.argsort(~valid, stable=True)
