"""The second stage, for one image: sampling regions, the text classifier, and their losses."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ovwsod_jax.codet.examples import Truth
from ovwsod_jax.codet.rpn import Proposals, box_error
from ovwsod_jax.ops.matching import match
from ovwsod_jax.ops.sampling import sample

CODING = (10.0, 5.0)
SCALE = 50.0
_FOREGROUND_FROM = 0.5


class Regions(NamedTuple):
    """Sampled regions with their objects' boxes, and labels that are -1 for background."""

    boxes: Float[Array, "R 4"]
    targets: Float[Array, "R 4"]
    labels: Int[Array, " R"]
    valid: Bool[Array, " R"]


class Predictor(nn.Module):
    """From a region's feature to its embedding, and to deltas that all classes share."""

    features: int

    @nn.compact
    def __call__(self, x: Float[Array, "R F"]) -> tuple[Float[Array, "R D"], Float[Array, "R 4"]]:
        x, width, init = x.astype(jnp.float32), x.shape[1], nn.initializers

        def small(key: PRNGKeyArray, shape: tuple[int, ...], dtype: jnp.dtype) -> Array:
            return jax.random.uniform(key, shape, dtype, -1, 1) / width**0.5

        embedding = nn.Dense(self.features, kernel_init=small, bias_init=small, name="embedding")(x)
        x = nn.relu(nn.Dense(width, kernel_init=init.lecun_uniform(), name="box1")(x))
        return embedding, nn.Dense(4, kernel_init=init.normal(0.001), name="box2")(x)


def unit(x: Float[Array, "*N D"]) -> Float[Array, "*N D"]:
    """Rows of length 1. A zero row stays zero, with a finite derivative."""
    return x * lax.rsqrt(jnp.maximum(jnp.square(x).sum(axis=-1, keepdims=True), 1e-24))


def classify(embeddings: Float[Array, "*N D"], texts: Float[Array, "K D"]) -> Float[Array, "*N K"]:
    """A logit for each unit text vector. There is no bias and no background class."""
    return SCALE * jnp.matmul(unit(embeddings), texts.T, precision="highest")


def sample_regions(key: PRNGKeyArray, proposals: Proposals, truth: Truth, count: int) -> Regions:
    """Draws from the proposals and the objects' own boxes, at most a quarter on objects."""
    valid = jnp.append(proposals.valid, truth.valid)
    boxes = jnp.where(valid[:, None], jnp.concatenate([proposals.boxes, truth.boxes]), 0)
    nearest, overlap = match(boxes, truth.boxes, truth.valid)
    on_object = overlap.at_least(_FOREGROUND_FROM)
    drawn = sample(key, valid & on_object, valid & ~on_object, count, count // 4)
    nearest = nearest[drawn.chosen]
    labels = jnp.where(drawn.positive, truth.labels[nearest], -1)
    return Regions(boxes[drawn.chosen], truth.boxes[nearest], labels, drawn.valid)


def losses(
    logits: Float[Array, "R K"],
    deltas: Float[Array, "R 4"],
    regions: Regions,
    counted: Bool[Array, " K"],
) -> tuple[Float[Array, ""], ...]:
    """The sums of the class loss, over the `counted` classes, and of the box loss."""
    counted = regions.valid[:, None] & counted
    targets = jax.nn.one_hot(regions.labels, logits.shape[1])
    surprise = optax.sigmoid_binary_cross_entropy(jnp.where(counted, logits, 0), targets)
    error = box_error(deltas, regions.boxes, regions.targets, regions.labels >= 0, CODING)
    return surprise.sum(where=counted), error
