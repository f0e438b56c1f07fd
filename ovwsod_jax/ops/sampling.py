"""Drawing a balanced sample of anchors or regions into a fixed number of slots."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, PRNGKeyArray


class Sample(NamedTuple):
    """The positives come first, then the negatives, then any slots that nothing was left for."""

    chosen: Int[Array, " S"]
    positive: Bool[Array, " S"]
    valid: Bool[Array, " S"]


def sample(
    key: PRNGKeyArray,
    positive: Bool[Array, " N"],
    negative: Bool[Array, " N"],
    count: int,
    most_positive: int,
) -> Sample:
    """Up to `most_positive` positives, then negatives up to `count`, without replacement."""
    luck = jax.random.uniform(key, positive.shape)
    slots = jnp.arange(min(count, len(luck)))
    positives = lax.top_k(jnp.where(positive, luck, -1), min(most_positive, len(slots)))[1]
    negatives = lax.top_k(jnp.where(negative, luck, -1), len(slots))[1]
    taken = jnp.minimum(positive.sum(), len(positives))
    index = jnp.append(positives, negatives)[slots + (slots >= taken) * (len(positives) - taken)]
    return Sample(index, slots < taken, slots < taken + negative.sum())
