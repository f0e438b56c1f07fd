"""What CoDet needs of a two-stage detector, for one image."""

from typing import Any, ClassVar, NamedTuple, Self

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from ovwsod_jax.codet.discovery import Discovery
from ovwsod_jax.codet.examples import Truth, View
from ovwsod_jax.codet.regions import Stage, refine
from ovwsod_jax.codet.rpn import Proposals
from ovwsod_jax.nets.weights import CONSTANTS, Params
from ovwsod_jax.ops.boxes import clip


class Scene(NamedTuple):
    """What the region heads read, its true size, and the proposal head's output."""

    features: PyTree
    size: Int[Array, " 2"]
    dense: Any


class Candidates(NamedTuple):
    """One stage's regions with their embeddings, zero in unused slots, and the whole image's."""

    proposals: Proposals
    embeddings: Float[Array, "n D"]
    whole: Float[Array, " D"]


class Network(nn.Module):
    """Use it through `bound`, inside whatever maps it over a batch.

    Attributes:
      pools_counts: Whether the proposal losses are divided by counts over the whole update.
    """

    stages: ClassVar[tuple[Stage, ...]]
    pools_counts: ClassVar[bool]

    def look(self, view: View, key: PRNGKeyArray | None = None) -> Scene:
        """The key is for stochastic depth, in training."""
        raise NotImplementedError

    def propose(self, scene: Scene, view: View, candidates: int, limit: int) -> Proposals:
        raise NotImplementedError

    def objectness(self, proposals: Proposals) -> Float[Array, " R"]:
        raise NotImplementedError

    def proposal_losses(
        self, scene: Scene, truth: Truth, key: PRNGKeyArray
    ) -> dict[str, tuple[Array, Array]]:
        """Each as a sum and the count to divide by."""
        raise NotImplementedError

    def describe(
        self, scene: Scene, boxes: Float[Array, "R 4"], stage: int = 0
    ) -> tuple[Float[Array, "R D"], Float[Array, "R 4"]]:
        """The embeddings and the deltas of boxes."""
        raise NotImplementedError

    def discoverer(self, stage: int) -> Discovery:
        raise NotImplementedError

    def segment(self, scene: Scene, boxes: Float[Array, "R 4"]) -> Float[Array, "R 28 28"] | None:
        """The mask logits of boxes, if the detector has any."""
        return None

    def candidates(
        self, view: View, candidates: int, count: int, key: PRNGKeyArray | None = None
    ) -> list[Candidates]:
        """The best proposals and the whole image, as each stage sees them.

        Regions that become empty leave, the rest close up, and the last stands for the image.
        """
        scene, found = self.look(view, key), []
        boxes, logits, valid = self.propose(scene, view, candidates, count)
        boxes = jnp.vstack([clip(boxes, view.size), jnp.append(jnp.zeros(2), view.size[::-1])])
        logits, valid = jnp.append(logits, 0), jnp.append(valid, True)
        for number, stage in enumerate(self.stages):
            order, last = jnp.argsort(~valid, stable=True), valid.sum() - 1
            boxes, logits, valid = boxes[order], logits[order], valid[order]
            embeddings, deltas = self.describe(scene, boxes, number)
            embeddings, real = jnp.where(valid[:, None], embeddings, 0), valid[1:]
            proposals = Proposals(jnp.where(real[:, None], boxes[:-1], 0), logits[:-1], real)
            own = jnp.where(real[:, None], embeddings[:-1], 0)
            found.append(Candidates(proposals, own, embeddings[last]))
            boxes, filled = refine(boxes, deltas, stage, view.size)
            valid &= filled
        return found

    def __call__(self, view: View, regions: int, group_size: int) -> None:
        """Touches every parameter, for `init`."""
        scene = self.look(view)
        proposals = self.propose(scene, view, regions, regions)
        self.segment(scene, proposals.boxes)
        for stage in range(len(self.stages)):
            own, _ = self.describe(scene, proposals.boxes, stage)
            self.discoverer(stage)(own, proposals, jnp.stack([own] * (group_size - 1)), own[0])

    @nn.nowrap
    def bound(self, params: Params) -> Self:
        return self.bind({"params": params, CONSTANTS: params[CONSTANTS]})
