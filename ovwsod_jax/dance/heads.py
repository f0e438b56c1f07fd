"""The base head (WSBDN or WSDDN) and the refinement stages: linear layers on each proposal."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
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


class _Layer(nn.Module):
    kernel_init: nn.initializers.Initializer
    width: int

    @nn.compact
    def __call__(self, inputs: int) -> tuple[Float[Array, "D width"], Float[Array, " width"]]:
        kernel = self.param("kernel", self.kernel_init, (inputs, self.width))
        return kernel, self.param("bias", nn.initializers.zeros, (self.width,))


class Heads(nn.Module):
    """`regressed` lists the stages that also move boxes. Without `background` the base is WSDDN."""

    num_classes: int
    stages: int = 3
    regressed: tuple[int, ...] = ()
    background: bool = True
    shared_deltas: bool = False

    @nn.compact
    def __call__(
        self, features: Float[Array, "R D"], valid: Bool[Array, " R"], fused: bool = False
    ) -> Logits:
        """`fused` reads the features once for all layers, which pays if all are needed."""
        count, normal = self.num_classes, nn.initializers.normal
        moved = 1 if self.shared_deltas else count
        base = nn.initializers.xavier_uniform(), count + self.background
        layers = {"classes0": base, "regions": base}
        layers |= {f"classes{k}": (normal(0.01), count + 1) for k in range(1, self.stages + 1)}
        layers |= {f"deltas{k}": (normal(0.001), 4 * moved) for k in self.regressed}
        weights = [_Layer(*each, name=name)(features.shape[1]) for name, each in layers.items()]
        features = jnp.where(valid[:, None], features, 0).astype(jnp.float32)
        if fused:
            kernel, bias = map(jnp.hstack, zip(*weights, strict=True))
            ends = np.cumsum([width for _, width in layers.values()])
            outputs = jnp.split(features @ kernel + bias, ends[:-1], axis=1)
        else:
            outputs = [features @ kernel + bias for kernel, bias in weights]
        own = dict(zip(layers, outputs, strict=True))
        return Logits(
            tuple(own[f"classes{k}"] for k in range(self.stages + 1)),
            own["regions"],
            {k: own[f"deltas{k}"].reshape(-1, moved, 4) for k in self.regressed},
        )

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
