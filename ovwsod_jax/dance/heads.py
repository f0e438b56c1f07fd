"""WSBDN and the refinement stages: linear layers on the proposals' features."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ovwsod_jax.ops.boxes import decode

BOX_WEIGHTS = (10.0, 5.0)


class Logits(NamedTuple):
    """Columns are the C classes and then background.

    Attributes:
      classes: Of WSBDN, then of each refinement stage.
      regions: WSBDN's second stream, which compares the proposals of one image.
      deltas: The last stage's box regression, if it has one.
    """

    classes: tuple[Float[Array, "R C+1"], ...]
    regions: Float[Array, "R C+1"]
    deltas: Float[Array, "R C 4"] | None


class Heads(nn.Module):
    num_classes: int
    stages: int = 3
    regress: bool = False

    @nn.compact
    def __call__(self, features: Float[Array, "R D"], valid: Bool[Array, " R"]) -> Logits:
        features = jnp.where(valid[:, None], features, 0).astype(jnp.float32)

        def linear(name: str, init: nn.initializers.Initializer, width: int = 0) -> Array:
            return nn.Dense(width or self.num_classes + 1, kernel_init=init, name=name)(features)

        uniform, normal = nn.initializers.xavier_uniform(), nn.initializers.normal
        classes = [linear("classes0", uniform)]
        classes += [linear(f"classes{k}", normal(0.01)) for k in range(1, self.stages + 1)]
        deltas = None
        if self.regress:
            deltas = linear(f"deltas{self.stages}", normal(0.001), 4 * self.num_classes)
            deltas = deltas.reshape(len(features), self.num_classes, 4)
        return Logits(tuple(classes), linear("regions", uniform), deltas)


def stage_scores(logits: Logits, stage: int, valid: Bool[Array, " R"]) -> Float[Array, "R C+1"]:
    """A stage's class probabilities. WSBDN's are also shared out among the proposals."""
    scores = jax.nn.softmax(logits.classes[stage], axis=1)
    if stage == 0:
        scores *= jax.nn.softmax(jnp.where(valid[:, None], logits.regions, -1e30), axis=0)
    return jnp.where(valid[:, None], scores, 0)


def predictions(
    logits: Logits, boxes: Float[Array, "R 4"], valid: Bool[Array, " R"]
) -> tuple[Float[Array, "R C+1"], Float[Array, "R #C 4"]]:
    """The scores and boxes of the last stage alone."""
    scores = stage_scores(logits, len(logits.classes) - 1, valid)
    if logits.deltas is None:
        return scores, boxes[:, None]
    return scores, decode(boxes[:, None], logits.deltas, BOX_WEIGHTS)
