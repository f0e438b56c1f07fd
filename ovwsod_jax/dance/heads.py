"""The base head (WSBDN or WSDDN) and the refinement stages: linear layers on each proposal."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ovwsod_jax.ops.boxes import decode

BOX_WEIGHTS = (10.0, 5.0)


class Logits(NamedTuple):
    """Columns are the C classes and then background, which WSDDN lacks.

    Attributes:
      classes: Of the base head, then of each refinement stage.
      regions: The base head's second stream, which compares the proposals of one image.
      deltas: The box regression of the stages that have one.
    """

    classes: tuple[Float[Array, "R _"], ...]
    regions: Float[Array, "R _"]
    deltas: dict[int, Float[Array, "R #C 4"]]


class Heads(nn.Module):
    """`regressed` lists the stages that also move boxes. Without `background` the base is WSDDN."""

    num_classes: int
    stages: int = 3
    regressed: tuple[int, ...] = ()
    background: bool = True
    shared_deltas: bool = False

    @nn.compact
    def __call__(self, features: Float[Array, "R D"], valid: Bool[Array, " R"]) -> Logits:
        features, count = (
            jnp.where(valid[:, None], features, 0).astype(jnp.float32),
            self.num_classes,
        )

        def linear(name: str, init: nn.initializers.Initializer, width: int) -> Array:
            return nn.Dense(width, kernel_init=init, name=name)(features)

        uniform, normal = nn.initializers.xavier_uniform(), nn.initializers.normal
        classes = [linear("classes0", uniform, count + self.background)]
        classes += [
            linear(f"classes{k}", normal(0.01), count + 1) for k in range(1, self.stages + 1)
        ]
        moved = 1 if self.shared_deltas else count
        deltas = {
            k: linear(f"deltas{k}", normal(0.001), 4 * moved).reshape(-1, moved, 4)
            for k in self.regressed
        }
        return Logits(tuple(classes), linear("regions", uniform, count + self.background), deltas)

    @nn.nowrap
    def predictions(
        self, logits: Logits, boxes: Float[Array, "R 4"], valid: Bool[Array, " R"]
    ) -> tuple[Float[Array, "R C+1"], Float[Array, "R #C 4"]]:
        """The scores and boxes of the last stage alone."""
        scores = stage_scores(logits, self.stages, valid)
        scores = jnp.pad(scores, ((0, 0), (0, self.num_classes + 1 - scores.shape[1])))
        return scores, stage_boxes(logits, self.stages, boxes)


def stage_scores(logits: Logits, stage: int, valid: Bool[Array, " R"]) -> Float[Array, "R _"]:
    """A stage's class probabilities. The base head's are also shared out among the proposals."""
    scores = jax.nn.softmax(logits.classes[stage], axis=1)
    if stage == 0:
        scores *= jax.nn.softmax(jnp.where(valid[:, None], logits.regions, -1e30), axis=0)
    return jnp.where(valid[:, None], scores, 0)


def stage_boxes(logits: Logits, stage: int, boxes: Float[Array, "R 4"]) -> Float[Array, "R #C 4"]:
    if stage not in logits.deltas:
        return boxes[:, None]
    return decode(boxes[:, None], logits.deltas[stage], BOX_WEIGHTS)
