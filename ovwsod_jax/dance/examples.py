"""One image and its proposals, scaled and padded into the arrays that the model reads."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from ovwsod_jax.data.canvases import pad
from ovwsod_jax.data.images import Size
from ovwsod_jax.data.proposals import Proposals
from ovwsod_jax.ops.host_boxes import iou, mirror

_NEAR_IOU, _NEAR_ODDS = 0.3, 9
_JITTER_SHIFT, _JITTER_SCALE = 0.15, 0.24


class View(NamedTuple):
    """What the model sees. A batch has a leading axis on every field.

    Attributes:
      image: uint8 RGB pixels, or the backbone's floating-point map if that was cached.
      size: The true size in pixels. What lies beyond it is padding.
      extent: The largest size in the image's block, up to which the authors' padding reaches.
    """

    image: Shaped[Array, "H W channels"]
    size: Int[Array, " 2"]
    extent: Int[Array, " 2"]
    boxes: Float[Array, "R 4"]
    valid: Bool[Array, " R"]


class Supervision(NamedTuple):
    """What the losses see: tags, and clusters by rising class. An unused slot has no member.

    Attributes:
      stand_in: The slot stands in for a tagged class with no cluster, and holds every proposal.
      dropped: How many clusters found no slot.
    """

    tags: Bool[Array, " C"]
    classes: Int[Array, " M"]
    members: Bool[Array, "M R"]
    stand_in: Bool[Array, " M"]
    dropped: Int[Array, ""]


def scale_proposals(
    proposals: Proposals, size: Size, new_size: Size, flip: bool, limit: int
) -> Proposals:
    """The best `limit` proposals in the resized image, truncated to integers like the authors'."""
    proposals = proposals.take(np.argsort(-proposals.objectness, kind="stable"))
    boxes = np.trunc(proposals.boxes * np.tile(np.divide(new_size, size)[::-1], 2))
    boxes = mirror(boxes, new_size[1]) if flip else boxes
    proposals = proposals._replace(boxes=boxes).clipped(new_size)
    return proposals.take(np.arange(min(limit, len(proposals.boxes))))


def sample_proposals(proposals: Proposals, count: int, rng: np.random.Generator) -> Proposals:
    """A random `count` of the proposals.

    Up to half go to the clusters' members, in turns. The rest favour what overlaps those.
    """
    total = len(proposals.boxes)
    if total <= count:
        return proposals
    shuffled = rng.permutation(total)
    members, boxes = proposals.cluster_members[:, shuffled], proposals.boxes[shuffled]
    turn = np.where(members, members.cumsum(axis=1), total + 1).min(axis=0, initial=total + 1)
    first = np.argsort(turn, kind="stable")[: min(count // 2, np.sum(turn <= total))]
    near = iou(boxes[turn == 1][:, None], boxes).max(axis=0, initial=0) > _NEAR_IOU
    waits = rng.exponential(np.where(near, 1 / _NEAR_ODDS, 1))
    waits[first] = -1
    return proposals.take(np.sort(shuffled[np.argpartition(waits, count)[:count]]))


def with_jittered(
    proposals: Proposals, count: int, size: Size, rng: np.random.Generator
) -> Proposals:
    """Adds up to `count` boxes that lie about the clusters' members, as moved proposals will."""
    if not (count and len(proposals.cluster_classes)):
        return proposals
    members = proposals.cluster_members[rng.integers(len(proposals.cluster_classes), size=count)]
    corners = proposals.boxes[(members * rng.random(members.shape)).argmax(axis=1)]
    sides = corners[:, 2:] - corners[:, :2]
    centres = corners[:, :2] + sides * rng.normal(0.5, _JITTER_SHIFT, sides.shape)
    halves = sides * rng.lognormal(0, _JITTER_SCALE, sides.shape) / 2
    return Proposals(
        np.vstack([proposals.boxes, np.rint(np.hstack([centres - halves, centres + halves]))]),
        np.pad(proposals.objectness, (0, count)),
        proposals.cluster_classes,
        np.pad(proposals.cluster_members, ((0, 0), (0, count))),
    ).clipped(size)


def make_view(
    image: np.ndarray, size: Size, extent: Size, boxes: np.ndarray, shape: Sequence[int]
) -> View:
    """Pads to `shape`, which is (height, width, proposal slots)."""
    *canvas, slots = shape
    fields: list[Any] = [
        pad(image, canvas),
        np.array(size, np.int32),
        np.array(extent, np.int32),
        pad(boxes.astype(np.float32), [slots]),
        np.arange(slots) < len(boxes),
    ]
    return View(*fields)


def make_supervision(
    proposals: Proposals, tags: Bool[np.ndarray, " C"], slots: int, cluster_slots: int
) -> Supervision:
    """If there are too many clusters, the classes take turns at the slots, in cluster order."""
    used = tags[proposals.cluster_classes] & proposals.cluster_members.any(axis=1)
    lacking = np.setdiff1d(np.flatnonzero(tags), proposals.cluster_classes[used])
    classes = np.concatenate([proposals.cluster_classes[used], lacking])
    everything = np.ones((len(lacking), len(proposals.boxes)), bool)
    members = np.concatenate([proposals.cluster_members[used], everything])

    order = np.argsort(classes, kind="stable")
    turn = np.arange(len(order)) - np.searchsorted(classes[order], classes[order])
    order = order[np.sort(np.argsort(turn, kind="stable")[:cluster_slots])]
    fields: list[Any] = [
        tags,
        pad(classes[order].astype(np.int32), [cluster_slots]),
        pad(members[order], [cluster_slots, slots]),
        pad(order >= used.sum(), [cluster_slots]),
        np.int32(len(classes) - len(order)),
    ]
    return Supervision(*fields)
