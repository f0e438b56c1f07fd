"""Which pseudo boxes teach each stage. This is all that sets the refinement methods apart."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ovwsod_jax.dance import mining
from ovwsod_jax.dance.examples import Supervision
from ovwsod_jax.dance.heads import Logits, stage_boxes, stage_scores
from ovwsod_jax.dance.labels import PseudoBoxes, all_members, best_members


class Voting(NamedTuple):
    """For SLV: each class's threshold, the votes' weight, and the image's size and canvas."""

    thresholds: Float[Array, " C"]
    weight: Float[Array, ""]
    size: Int[Array, " 2"]
    canvas: tuple[int, int]


def pseudo_boxes(
    rule: str,
    logits: Logits,
    boxes: Float[Array, "R 4"],
    valid: Bool[Array, " R"],
    given: Supervision,
    voting: Voting | None = None,
    top_sizes: Sequence[Int[Array, " M"]] | None = None,
) -> tuple[dict[int, PseudoBoxes], dict[str, Array]]:
    """Those of each stage, and numbers to log. Clusters teach WSBDN, and each stage the next.

    OICR's rule is DANCE's, given one cluster of all proposals for each class. `top_sizes`
    replaces the k-means of each of PCL's stages.
    """
    logits, boxes = lax.stop_gradient(logits), jnp.where(valid[:, None], boxes, 0)
    scores = [stage_scores(logits, k, valid) for k in range(len(logits.classes) - 1)]
    pseudo, counters = {}, {}
    if logits.regions.shape[1] > len(given.tags):
        pseudo[0] = all_members(boxes, jax.nn.softmax(logits.classes[0], axis=1), given)
    for k, own in enumerate(scores):
        if rule == "slv" and k == len(scores) - 1:
            assert voting
            mean = jnp.mean(jnp.stack(scores[1:]), axis=0)
            voted, counters["crowded_votes"] = mining.slv(
                boxes, mean, given, voting.thresholds, voting.size, voting.canvas
            )
            pseudo[k + 1] = voted._replace(scores=voted.scores * voting.weight)
        elif rule in ("pcl", "slv"):
            pseudo[k + 1] = mining.pcl(
                boxes, own, given, None if top_sizes is None else top_sizes[k]
            )
        elif rule == "mist":
            pseudo[k + 1] = mining.mist(stage_boxes(logits, k, boxes), own, given)
        else:
            pseudo[k + 1] = best_members(boxes, own, given)
    return pseudo, counters
