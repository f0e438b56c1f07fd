"""Exact greedy non-maximum suppression with a fixed-size result."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Num

from ovwsod_jax.ops.boxes import Overlap, clip, overlap

_TILE = 256


class Detections(NamedTuple):
    """A fixed number of slots, by falling score, the valid ones first. A mask spans its box."""

    boxes: Float[Array, "K 4"]
    scores: Float[Array, " K"]
    labels: Int[Array, " K"]
    valid: Bool[Array, " K"]
    masks: Float[Array, "K P P"] | None = None


def nms(
    boxes: Float[Array, "N 4"],
    scores: Float[Array, " N"],
    valid: Bool[Array, " N"],
    threshold: float,
    limit: int,
    groups: Int[Array, " N"] | None = None,
) -> tuple[Int[Array, " limit"], Bool[Array, " limit"]]:
    """The first `limit` survivors of greedy NMS by falling score, and which slots are filled.

    A box goes if its IoU with a kept box of its group is above `threshold`. Among equal scores
    the lower index comes first. The loop takes a tile of boxes a turn, and ends as soon as
    `limit` are kept, so memory is O(tile x limit) however many boxes there are.
    """
    if not len(boxes):
        return jnp.zeros(limit, int), jnp.zeros(limit, bool)
    tile = min(_TILE, len(boxes))
    order = jnp.argsort(jnp.where(valid, -scores, jnp.inf), stable=True)
    order = jnp.pad(order, (0, -len(order) % tile))
    total = valid.sum()
    place, slots = jnp.arange(tile), jnp.arange(limit)
    # torchvision on a CPU compares a float32 IoU with a float64 threshold, so an IoU of exactly
    # 3/10 counts as above 0.3, while 1/2 is not above 0.5.
    exceeds = Overlap.at_least if float(np.float32(threshold)) > threshold else Overlap.above

    def clash(first: Array, second: Array) -> Array:
        hit = exceeds(overlap(boxes[first][:, None], boxes[second][None]), threshold)
        return hit if groups is None else hit & (groups[first][:, None] == groups[second][None])

    def visit(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        start, kept, count = state
        index = lax.dynamic_slice_in_dim(order, start, tile)
        beaten = jnp.any(clash(kept, index) & (slots < count)[:, None], axis=0)
        alive = (start + place < total) & ~beaten
        keep = _settle(clash(index, index) & (place[:, None] < place), alive)
        slot = jnp.where(keep, count + jnp.cumsum(keep) - 1, limit)
        return start + tile, kept.at[slot].set(index, mode="drop"), count + keep.sum()

    # Derived from the inputs, so that inside shard_map the carry varies over the mesh.
    zero = total * 0
    _, kept, count = lax.while_loop(
        lambda state: (state[0] < total) & (state[2] < limit), visit, (zero, slots * zero, zero)
    )
    return kept, slots < count


def _settle(beats: Bool[Array, "T T"], alive: Bool[Array, " T"]) -> Bool[Array, " T"]:
    """Iterates "kept unless a kept box beats it" to its one fixed point, the greedy answer.

    It takes as many turns as the longest chain of overlapping boxes, usually a handful.
    """

    def turn(state: tuple[Array, Array]) -> tuple[Array, Array]:
        keep = alive & ~jnp.any(beats & state[0][:, None], axis=0)
        return keep, jnp.any(keep != state[0])

    return lax.while_loop(lambda state: state[1], turn, (alive, alive.any()))[0]


def detect(
    boxes: Float[Array, "R #C 4"],
    scores: Float[Array, "R C"],
    valid: Bool[Array, " R"],
    size: Num[Array, " 2"],
    *,
    score_threshold: float,
    nms_threshold: float,
    limit: int,
) -> Detections:
    """Clips regions to the image, runs NMS within each class and keeps the best `limit`."""
    regions, classes = scores.shape
    valid &= jnp.isfinite(boxes).all((1, 2)) & jnp.isfinite(scores).all(1)
    valid = (valid[:, None] & (scores > score_threshold)).ravel()
    boxes = jnp.broadcast_to(clip(boxes, size), (regions, classes, 4)).reshape(-1, 4)
    scores, labels = scores.ravel(), jnp.arange(regions * classes) % classes
    index, kept = nms(boxes, scores, valid, nms_threshold, limit, labels)
    return Detections(
        jnp.where(kept[:, None], boxes[index], 0),
        jnp.where(kept, scores[index], 0),
        labels[index],
        kept,
    )
