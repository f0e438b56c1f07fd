"""Pixel normalisation."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt8

from ovwsod_jax.ops.padding import inside

# The order of the channels, then their means and deviations on the 0-255 scale.
NORMALISATIONS = {
    "imagenet": ((0, 1, 2), (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    "caffe": ((2, 1, 0), (103.939, 116.779, 123.68), (1.0, 1.0, 1.0)),
    "msra": ((2, 1, 0), (103.53, 116.28, 123.675), (1.0, 1.0, 1.0)),
}


def normalise(
    image: UInt8[Array, "H W 3"], size: Int[Array, " 2"], name: str
) -> Float[Array, "H W 3"]:
    """RGB pixels as the weights expect them, with zeros beyond the image's true `size`."""
    order, mean, deviation = NORMALISATIONS[name]
    pixels = (image[..., order] - jnp.array(mean)) / jnp.array(deviation)
    return jnp.where(inside(image.shape, size)[..., None], pixels, 0)
