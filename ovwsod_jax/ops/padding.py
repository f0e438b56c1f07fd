"""Masks for maps that are padded at the bottom and right."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ovwsod_jax.ops.swapping import swappable


def inside(shape: tuple[int, ...], size: Int[Array, " 2"]) -> Bool[Array, "H W"]:
    return (jnp.arange(shape[0]) < size[0])[:, None] & (jnp.arange(shape[1]) < size[1])


@swappable
def zero_outside(x: Float[Array, "H W C"], size: Int[Array, " 2"]) -> Float[Array, "H W C"]:
    return jnp.where(inside(x.shape, size)[..., None], x, 0)
