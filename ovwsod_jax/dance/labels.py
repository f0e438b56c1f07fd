"""Pseudo boxes from clusters, and the labels that they give the proposals."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ovwsod_jax.dance.examples import Supervision
from ovwsod_jax.ops.matching import match

IGNORED = -1


class PseudoBoxes(NamedTuple):
    """In order of precedence: a proposal that overlaps two equally takes the first."""

    boxes: Float[Array, "G 4"]
    classes: Int[Array, " G"]
    scores: Float[Array, " G"]
    valid: Bool[Array, " G"]

    @classmethod
    def by_slot(
        cls,
        given: Supervision,
        boxes: Float[Array, "M n 4"],
        scores: Float[Array, "M n"],
        valid: Bool[Array, "M n"],
    ) -> PseudoBoxes:
        """From several for each slot of `given`."""
        classes, valid = given.classes.repeat(valid.shape[1]), valid & given.members.any(1)[:, None]
        return cls(boxes.reshape(-1, 4), classes, scores.ravel(), valid.ravel())


class Labels(NamedTuple):
    """Each proposal's class (C for background, or IGNORED), and its pseudo box's score and box."""

    classes: Int[Array, " R"]
    weights: Float[Array, " R"]
    targets: Float[Array, "R 4"]


def best_members(
    boxes: Float[Array, "R 4"], scores: Float[Array, "R C+1"], given: Supervision
) -> PseudoBoxes:
    """What teaches a refinement stage: the member of each cluster that scores highest."""
    best = _best_member(scores, given)
    valid = given.members.any(axis=1)
    return PseudoBoxes(boxes[best], given.classes, scores[best, given.classes], valid)


def all_members(
    boxes: Float[Array, "R 4"], scores: Float[Array, "R C+1"], given: Supervision
) -> PseudoBoxes:
    """What teaches WSBDN: every member of every cluster, or a class's best proposal if it has none.

    A proposal in several clusters is listed for the first alone, since a later copy would lose
    every tie. So R slots always suffice.
    """
    best = _best_member(scores, given)[:, None] == jnp.arange(len(boxes))
    members = given.members & (best | ~given.stand_in[:, None])
    valid, cluster = members.any(axis=0), members.argmax(axis=0)
    order = jnp.argsort(jnp.where(valid, cluster, len(members)), stable=True)
    ones = jnp.ones(len(boxes))
    return PseudoBoxes(boxes[order], given.classes[cluster[order]], ones, valid[order])


def _best_member(scores: Float[Array, "R C+1"], given: Supervision) -> Int[Array, " M"]:
    return jnp.where(given.members, scores.T[given.classes], -1).argmax(axis=1)


def assign(
    boxes: Float[Array, "R 4"],
    pseudo: PseudoBoxes,
    num_classes: int,
    ignore_below: float,
    foreground_from: float = 0.5,
) -> Labels:
    index, overlap = match(boxes, pseudo.boxes, pseudo.valid)
    rest = jnp.where(overlap.at_least(ignore_below), num_classes, IGNORED)
    classes = jnp.where(overlap.at_least(foreground_from), pseudo.classes[index], rest)
    return Labels(classes, pseudo.scores[index], pseudo.boxes[index])
