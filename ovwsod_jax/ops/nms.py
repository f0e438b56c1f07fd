"""Exact greedy non-maximum suppression with a fixed-size result."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Num

from ovwsod_jax.ops.boxes import Overlap, clip, overlap
from ovwsod_jax.ops.swapping import swappable

# An accelerator waits for the host at each turn of a loop, so it takes few and large turns.
_CPU_TILE, _ACCELERATOR_TILES = 256, (1024, 4096)
_STEPS_A_TURN = 4


class Detections(NamedTuple):
    """A fixed number of slots, by falling score, the valid ones first. A mask spans its box."""

    boxes: Float[Array, "K 4"]
    scores: Float[Array, " K"]
    labels: Int[Array, " K"]
    valid: Bool[Array, " K"]
    masks: Float[Array, "K P P"] | None = None


@swappable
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
    run = functools.partial(_tiled, threshold=threshold, limit=limit)
    return lax.platform_dependent(
        *(boxes, scores, valid, groups),
        cpu=functools.partial(run, tile=_CPU_TILE, steps=1),
        default=functools.partial(
            run, tile=int(np.clip(2 * limit, *_ACCELERATOR_TILES)), steps=_STEPS_A_TURN
        ),
    )


def _tiled(
    boxes: Array,
    scores: Array,
    valid: Array,
    groups: Array | None,
    *,
    threshold: float,
    limit: int,
    tile: int,
    steps: int,
) -> tuple[Array, Array]:
    tile = min(tile, len(boxes))
    order = jnp.argsort(jnp.where(valid, -scores, jnp.inf), stable=True)
    order = jnp.pad(order, (0, -len(order) % tile))
    total = valid.sum()
    place, slots = jnp.arange(tile), jnp.arange(limit)
    exceeds = Overlap.at_least if is_inclusive(threshold) else Overlap.above

    def clash(first: Array, second: Array) -> Array:
        hit = exceeds(overlap(boxes[first][:, None], boxes[second][None]), threshold)
        return hit if groups is None else hit & (groups[first][:, None] == groups[second][None])

    def visit(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        start, kept, count = state
        index = lax.dynamic_slice_in_dim(order, start, tile)
        beaten = jnp.any(clash(kept, index) & (slots < count)[:, None], axis=0)
        alive = (start + place < total) & ~beaten
        keep = _settle(clash(index, index) & (place[:, None] < place), alive, steps)
        slot = jnp.where(keep, count + jnp.cumsum(keep) - 1, limit)
        return start + tile, kept.at[slot].set(index, mode="drop"), count + keep.sum()

    # Derived from the inputs, so that inside shard_map the carry varies over the mesh.
    zero = total * 0
    _, kept, count = lax.while_loop(
        lambda state: (state[0] < total) & (state[2] < limit), visit, (zero, slots * zero, zero)
    )
    return kept, slots < count


def is_inclusive(threshold: float) -> bool:
    """Whether an IoU of exactly `threshold` suppresses, as 3/10 does and 1/2 does not.

    That is torchvision's way on a CPU, where a float32 IoU meets a float64 threshold.
    """
    return float(np.float32(threshold)) > threshold


def _settle(beats: Bool[Array, "T T"], alive: Bool[Array, " T"], steps: int) -> Bool[Array, " T"]:
    """Iterates "kept unless a kept box beats it" to its one fixed point, the greedy answer.

    It takes as many steps as the longest chain of overlapping boxes, usually a handful.
    """

    def turn(state: tuple[Array, Array]) -> tuple[Array, Array]:
        keep = state[0]
        for _ in range(steps):
            keep, before = alive & ~jnp.any(beats & keep[:, None], axis=0), keep
        return keep, jnp.any(keep != before)

    return lax.while_loop(lambda state: state[1], turn, (alive, alive.any()))[0]


@swappable
def nms_by_class(
    boxes: Float[Array, "R C 4"],
    scores: Float[Array, "R C"],
    valid: Bool[Array, "R C"],
    threshold: float,
    limit: int,
) -> tuple[Int[Array, " limit"], Bool[Array, " limit"]]:
    """`nms` within each class. Its indices count along the rows."""
    labels = jnp.arange(scores.size) % scores.shape[1]
    return nms(boxes.reshape(-1, 4), scores.ravel(), valid.ravel(), threshold, limit, labels)


@swappable
def best(scores: Float[Array, " N"], limit: int) -> tuple[Float[Array, " K"], Int[Array, " K"]]:
    """The highest scores, up to `limit` of them, and their indices."""
    return lax.top_k(scores, min(limit, len(scores)))


def detect(
    boxes: Float[Array, "R #C 4"],
    scores: Float[Array, "R C"],
    valid: Bool[Array, " R"],
    size: Num[Array, " 2"],
    *,
    score_threshold: float,
    nms_threshold: float,
    limit: int,
    merge_above: float = 0.0,
) -> Detections:
    """Clips regions to the image, runs NMS within each class and keeps the best `limit`.

    With `merge_above`, each becomes the mean, by score, of the boxes with a higher IoU with it.
    """
    valid &= jnp.isfinite(boxes).all((1, 2)) & jnp.isfinite(scores).all(1)
    valid = valid[:, None] & (scores > score_threshold)
    boxes = jnp.broadcast_to(clip(boxes, size), (*scores.shape, 4))
    index, kept = nms_by_class(boxes, scores, valid, nms_threshold, limit)
    found, labels = boxes.reshape(-1, 4)[index], index % scores.shape[1]
    if merge_above:
        others = jnp.where(valid[..., None], boxes, 0).swapaxes(0, 1)[labels]
        votes = jnp.where(overlap(found[:, None], others).above(merge_above), scores.T[labels], 0)
        total = votes.sum(axis=1, keepdims=True)
        found = jnp.where(total > 0, jnp.sum(votes[..., None] * others, axis=1) / total, found)
    scores = jnp.where(kept, scores.ravel()[index], 0)
    return Detections(jnp.where(kept[:, None], found, 0), scores, labels, kept)
