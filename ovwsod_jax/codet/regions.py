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
from ovwsod_jax.ops.boxes import clip, decode
from ovwsod_jax.ops.matching import match
from ovwsod_jax.ops.sampling import sample

SCALE = 50.0


class Stage(NamedTuple):
    """One pass over the regions: the IoU from which one is on an object, and the deltas' scale."""

    foreground_from: float
    coding: tuple[float, float]


class Regions(NamedTuple):
    """Regions with the slots of their nearest objects, and labels that are -1 for background."""

    boxes: Float[Array, "R 4"]
    objects: Int[Array, " R"]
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


def label(
    boxes: Float[Array, "R 4"], valid: Bool[Array, " R"], truth: Truth, stage: Stage
) -> Regions:
    boxes = jnp.where(valid[:, None], boxes, 0)
    nearest, overlap = match(boxes, truth.boxes, truth.valid)
    labels = jnp.where(overlap.at_least(stage.foreground_from), truth.labels[nearest], -1)
    return Regions(boxes, nearest, labels, valid)


def sample_regions(
    key: PRNGKeyArray, proposals: Proposals, truth: Truth, count: int, stage: Stage
) -> Regions:
    """Draws from the proposals and the objects' boxes. Up to a quarter are on objects, first."""
    valid = jnp.append(proposals.valid, truth.valid)
    boxes, nearest, labels, _ = label(
        jnp.vstack([proposals.boxes, truth.boxes]), valid, truth, stage
    )
    negative = valid & (labels < 0) & truth.is_clear(boxes, stage.foreground_from)
    chosen, positive, valid = sample(key, labels >= 0, negative, count, count // 4)
    return Regions(boxes[chosen], nearest[chosen], jnp.where(positive, labels[chosen], -1), valid)


def refine(
    boxes: Float[Array, "R 4"], deltas: Float[Array, "R 4"], stage: Stage, size: Int[Array, " 2"]
) -> tuple[Float[Array, "R 4"], Bool[Array, " R"]]:
    """The boxes that a stage hands on, with no gradient, and which of them are not empty."""
    boxes = lax.stop_gradient(clip(decode(boxes, deltas, stage.coding), size))
    return boxes, (boxes[:, 2:] > boxes[:, :2]).all(axis=1)


def federated(labels: Bool[Array, " K+1"], draws: Int[Array, " n"]) -> Bool[Array, " K"]:
    """The classes of a block's `labels`, topped up from the `draws` to as many as there are draws.

    The last label is background, which counts as one. A draw of -1 is no class.
    """
    new = (draws >= 0) & ~labels[draws]
    taken = new & (labels.sum() + jnp.cumsum(new) <= len(draws))
    return labels.at[jnp.where(taken, draws, -1)].set(True)[:-1]


def losses(
    logits: Float[Array, "R K"],
    deltas: Float[Array, "R 4"],
    regions: Regions,
    truth: Truth,
    counted: Bool[Array, " K"],
    stage: Stage,
) -> tuple[Float[Array, ""], ...]:
    """The sums of the class loss, over the `counted` classes, and of the box loss."""
    counted, objects = regions.valid[:, None] & counted, truth.boxes[regions.objects]
    targets = jax.nn.one_hot(regions.labels, logits.shape[1])
    surprise = optax.sigmoid_binary_cross_entropy(jnp.where(counted, logits, 0), targets)
    error = box_error(deltas, regions.boxes, objects, regions.labels >= 0, stage.coding)
    return surprise.sum(where=counted), error
