"""Co-occurrence discovery: which of an image's regions shows the concept that its group shares."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ovwsod_jax.codet.regions import classify, unit
from ovwsod_jax.codet.rpn import Proposals
from ovwsod_jax.ops.boxes import area


def supports(row: Int[Array, "*B"], group_size: int) -> Int[Array, "*B G-1"]:
    """The other rows of a row's group, in batch order."""
    place, others = row[..., None] % group_size, jnp.arange(group_size - 1)
    return row[..., None] - place + others + (others >= place)


def similarity(
    query: Float[Array, "n D"],
    others: Float[Array, "S n D"],
    text: Float[Array, " D"],
    guidance: str,
) -> Float[Array, "n S n"]:
    """Cosines between regions, with the channels weighted by the concept's text.

    The weights have a mean of 1 for "l1", as in the authors' code, and a mean square of 1 for
    "l2", as in their paper.
    """
    size = jnp.abs(text)
    weights = {"l1": size / size.mean(), "l2": len(text) ** 0.5 * unit(size), "none": 1}[guidance]
    return jnp.einsum("id,sjd->isj", unit(query) * weights, unit(others), precision="highest")


class Discovery(nn.Module):
    """Each region's share in the prototype. Unused slots must hold zero embeddings.

    Attributes:
      rule: "mlp" is CoDet. The others pick one region: the one that is most like some region of
        every support ("heuristic"), most like the text ("region_word"), or largest ("max_size").
    """

    rule: str = "mlp"
    guidance: str = "l1"

    @nn.compact
    def __call__(
        self,
        query: Float[Array, "n D"],
        proposals: Proposals,
        others: Float[Array, "S n D"],
        text: Float[Array, " D"],
    ) -> Float[Array, " n"]:
        count = len(query)
        alike = similarity(query, others, text, self.guidance)
        if self.rule == "mlp":
            first, second = nn.initializers.lecun_uniform(), nn.initializers.normal(0.001)
            x = nn.relu(nn.Dense(count, kernel_init=first, name="fc1")(alike.reshape(count, -1)))
            scores = nn.Dense(1, kernel_init=second, name="fc2")(x)[:, 0]
            return nn.softmax(jnp.where(proposals.valid, scores, -1e30))
        real: Bool[Array, "S n"] = others.any(axis=2)
        scores = {
            "heuristic": jnp.where(real, alike, -1e3).max(axis=2).mean(axis=1),
            "region_word": classify(query, text[None])[:, 0],
            "max_size": area(proposals.boxes),
        }[self.rule]
        return jax.nn.one_hot(jnp.argmax(jnp.where(proposals.valid, scores, -jnp.inf)), count)
