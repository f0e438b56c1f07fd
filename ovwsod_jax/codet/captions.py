"""The two losses of one captioned image.

The authors' values also count ln 2 for a background column and for the zero vectors of devices
that hold no captions. Those have no gradient, and are left out.
"""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from ovwsod_jax.codet.regions import classify


def region_word(
    prototype: Float[Array, " D"],
    concepts: Float[Array, "V D"],
    concept: Int[Array, ""],
    counted: Bool[Array, " V"],
) -> Float[Array, ""]:
    """The prototype should name `concept`, and none of the other `counted` concepts."""
    targets = jax.nn.one_hot(concept, len(concepts))
    surprise = optax.sigmoid_binary_cross_entropy(classify(prototype, concepts), targets)
    return surprise.sum(where=counted)


def image_text(
    whole: Float[Array, " D"],
    captions: Float[Array, "B D"],
    row: Int[Array, ""],
    block_size: int,
    near: float,
    far: float,
) -> Float[Array, ""]:
    """The whole image should match the caption of its `row`, and no other of the global batch.

    Other captions weigh `near` within its block, and `far` beyond it.
    """
    rows = jnp.arange(len(captions))
    weights = jnp.where(rows // block_size == row // block_size, near, far)
    surprise = optax.sigmoid_binary_cross_entropy(classify(whole, captions), rows == row)
    return jnp.sum(jnp.where(rows == row, 1, weights) * surprise)
