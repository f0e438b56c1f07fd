"""The region proposal network, for one image: anchors, head, proposals, labels and losses."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from ovwsod_jax.codet.examples import Truth
from ovwsod_jax.engine.step import DECIDED
from ovwsod_jax.ops import boxes as box_ops
from ovwsod_jax.ops.convolutions import convolve
from ovwsod_jax.ops.matching import match
from ovwsod_jax.ops.nms import best, nms
from ovwsod_jax.ops.padding import inside, zero_outside
from ovwsod_jax.ops.sampling import Sample

_CODING = (1.0, 1.0)
_NEGATIVE_BELOW, _POSITIVE_FROM, _NMS = 0.3, 0.7, 0.7
_TIE = 1e-4


class Anchors(NamedTuple):
    """By row, column and shape, with the head's output. Those in the padding are not valid."""

    boxes: Float[Array, "A 4"]
    valid: Bool[Array, " A"]
    logits: Float[Array, " A"]
    deltas: Float[Array, "A 4"]


class Proposals(NamedTuple):
    """By falling logit. The unused slots come last, and hold zeros."""

    boxes: Float[Array, "R 4"]
    logits: Float[Array, " R"]
    valid: Bool[Array, " R"]


class Rpn(nn.Module):
    """A 3x3 convolution, then a logit and four deltas for each anchor. Ratios are height/width."""

    stride: int
    sizes: tuple[int, ...]
    ratios: tuple[float, ...]
    dtype: DTypeLike = jnp.float32

    def setup(self) -> None:
        shapes, init = len(self.sizes) * len(self.ratios), nn.initializers.normal(0.01)
        self.logits = nn.Dense(shapes, kernel_init=init)
        self.deltas = nn.Dense(4 * shapes, kernel_init=init)

    def __call__(self, features: Float[Array, "h w C"], size: Int[Array, " 2"]) -> Anchors:
        logits, deltas = self._head(zero_outside(features, size), 1)
        valid = jnp.repeat(inside(features.shape, size).ravel(), logits.shape[2])
        return Anchors(
            self.anchors(*logits.shape[:2]), valid, logits.ravel(), deltas.reshape(-1, 4)
        )

    def at(
        self, features: Float[Array, "h w C"], size: Int[Array, " 2"], index: Int[Array, " S"]
    ) -> tuple[Float[Array, " S"], Float[Array, "S 4"]]:
        """The logits and deltas of a few anchors, whose gradient is far cheaper than the map's."""
        cell, shape = jnp.divmod(index, len(self.sizes) * len(self.ratios))
        row, column = (
            each[:, None] + jnp.arange(3) for each in jnp.divmod(cell, features.shape[1])
        )
        x = jnp.pad(zero_outside(features, size), ((1, 1), (1, 1), (0, 0)))
        logits, deltas = self._head(x[row[:, :, None], column[:, None]], 0)
        own = jnp.arange(len(index)), shape
        return logits[:, 0, 0][own], deltas.reshape(len(index), -1, 4)[own]

    @nn.compact
    def _head(self, x: Array, padding: int) -> tuple[Array, Array]:
        options: dict[str, Any] = dict(kernel_init=self.logits.kernel_init, dtype=self.dtype)
        x = nn.Conv(
            x.shape[-1],
            (3, 3),
            padding=padding,
            name="conv",
            conv_general_dilated=convolve,
            **options,
        )(x)
        x = nn.relu(x).astype(jnp.float32)
        return self.logits(x), self.deltas(x)

    @nn.nowrap
    def anchors(self, height: int, width: int) -> Float[Array, "A 4"]:
        """Centred on the top-left corners of the cells."""
        widths = np.sqrt(np.square(self.sizes)[:, None] / self.ratios)
        halves = np.stack([widths, widths * self.ratios], axis=-1).reshape(-1, 2) / 2
        x, y = jnp.meshgrid(jnp.arange(width), jnp.arange(height))
        centres = jnp.stack([x, y, x, y], axis=-1)[:, :, None] * self.stride
        return (centres + np.hstack([-halves, halves]).astype(np.float32)).reshape(-1, 4)


def propose(anchors: Anchors, size: Int[Array, " 2"], candidates: int, limit: int) -> Proposals:
    """The first `limit` that NMS leaves of the best `candidates`. No gradient passes."""
    anchors = lax.stop_gradient(anchors)
    logits = jnp.where(anchors.valid, anchors.logits, -jnp.inf)
    logits, top = best(logits, candidates)
    boxes = box_ops.clip(box_ops.decode(anchors.boxes[top], anchors.deltas[top], _CODING), size)
    valid = jnp.isfinite(logits) & (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    return survivors(Proposals(boxes, logits, valid), _NMS, limit)


def survivors(candidates: Proposals, threshold: float, limit: int) -> Proposals:
    boxes, logits, valid = candidates
    index, kept = nms(boxes, logits, valid, threshold, limit)
    found = jnp.where(kept[:, None], boxes[index], 0), jnp.where(kept, logits[index], 0), kept
    return Proposals(*(checkpoint_name(each, DECIDED) for each in found))


def label(anchors: Anchors, truth: Truth) -> tuple[Bool[Array, " A"], Bool[Array, " A"]]:
    """The positive anchors and the negative ones. The rest are ignored.

    The best anchors of each object are positive too, if they touch it at all.
    """
    objects = jnp.where(truth.valid[:, None], truth.boxes, 0)
    boxes = jnp.where(anchors.valid[:, None], anchors.boxes, 0)
    iou = box_ops.overlap(boxes[:, None], objects).iou()
    # Anchors of one area that all contain an object tie, and rounding must not choose among them.
    best = jnp.any(iou > iou.max(axis=0) * (1 - _TIE), axis=1)
    highest = iou.max(axis=1)
    positive = best | (highest >= _POSITIVE_FROM)
    clear = (highest < _NEGATIVE_BELOW) & truth.is_clear(boxes, _NEGATIVE_BELOW)
    return positive, anchors.valid & ~positive & clear


def losses(
    boxes: Float[Array, "S 4"],
    logits: Float[Array, " S"],
    deltas: Float[Array, "S 4"],
    truth: Truth,
    sample: Sample,
) -> tuple[Float[Array, ""], ...]:
    """The sums, over the sampled anchors, of the objectness loss and of the positives' L1 loss."""
    matched = truth.boxes[match(boxes, truth.boxes, truth.valid)[0]]
    logits = jnp.where(sample.valid, logits, 0)
    surprise = optax.sigmoid_binary_cross_entropy(logits, sample.positive)
    return surprise.sum(where=sample.valid), box_error(
        deltas, boxes, matched, sample.positive, _CODING
    )


def box_error(
    deltas: Float[Array, "R 4"],
    boxes: Float[Array, "R 4"],
    targets: Float[Array, "R 4"],
    counted: Bool[Array, " R"],
    coding: tuple[float, float],
) -> Float[Array, ""]:
    """The L1 distance of `deltas` from those that move `boxes` onto `targets`."""
    difference = deltas - box_ops.encode(boxes, targets, coding)
    return jnp.abs(jnp.where(counted[:, None], difference, 0)).sum()
