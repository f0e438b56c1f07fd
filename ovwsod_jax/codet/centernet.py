"""CenterNet2's proposal head, for one image: a heat and four distances at each cell of P3 to P7."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from ovwsod_jax.codet.examples import Truth
from ovwsod_jax.codet.rpn import Proposals, survivors
from ovwsod_jax.nets.pyramids import Maps, conv3x3, level_size
from ovwsod_jax.ops.boxes import area, overlap
from ovwsod_jax.ops.nms import best
from ovwsod_jax.ops.padding import inside, zero_outside

# Each level learns the objects whose half diagonal is in its range.
RANGES = {3: (0, 80), 4: (64, 160), 5: (128, 320), 6: (256, 640), 7: (512, 1e7)}
_FAINT, _NMS, _SURE = 1e-4, 0.9, 0.85
_OUTWARDS = np.array([-1, -1, 1, 1], np.float32)


class Cells(NamedTuple):
    """By row and column, with the head's output. Those in the padding are not valid.

    Attributes:
      distances: To the left, top, right and bottom of the cell's object, in strides.
    """

    centres: Float[Array, "M 2"]
    strides: Float[Array, "M 1"]
    ranges: Float[Array, "M 2"]
    valid: Bool[Array, " M"]
    logits: Float[Array, " M"]
    distances: Float[Array, "M 4"]


class Targets(NamedTuple):
    """What each cell should say. `peaks` counts the objects that are centred in it."""

    heat: Float[Array, " M"]
    peaks: Int[Array, " M"]
    regressed: Bool[Array, " M"]
    distances: Float[Array, "M 4"]


class _Tower(nn.Module):
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Float[Array, "h w C"], size: Int[Array, " 2"]) -> tuple[Array, Array]:
        real = jnp.broadcast_to(inside(x.shape, size)[..., None], x.shape)
        init = nn.initializers.normal(0.01)
        for i in range(4):
            x = conv3x3(f"conv{i}", x, size, x.shape[2], kernel_init=init, dtype=self.dtype)
            norm = nn.GroupNorm(32, epsilon=1e-5, dtype=self.dtype, name=f"norm{i}")
            x = nn.relu(norm(zero_outside(x, size)[None], mask=real[None])[0])

        def output(name: str, features: int, bias: float) -> Array:
            start = nn.initializers.constant(bias)
            return conv3x3(name, x, size, features, kernel_init=init, bias_init=start)

        return output("heat", 1, -np.log(99)), output("distances", 4, 8)


class CenterNet(nn.Module):
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, maps: Maps, extent: Int[Array, " 2"]) -> list[Cells]:
        tower, levels = _Tower(self.dtype, name="tower"), []
        scales = self.param("scales", nn.initializers.ones, (len(RANGES),))
        for level, x, scale in zip(RANGES, maps, scales, strict=True):
            logits, distances = tower(x, level_size(extent, level))
            levels.append(cells(level, extent, logits[..., 0], nn.relu(scale * distances)))
        return levels


def cells(
    level: int,
    extent: Int[Array, " 2"],
    logits: Float[Array, "h w"],
    distances: Float[Array, "h w 4"],
) -> Cells:
    return Cells(
        (jnp.dstack(jnp.meshgrid(*map(jnp.arange, logits.shape[::-1]))).reshape(-1, 2) + 0.5)
        * 2**level,
        jnp.full((logits.size, 1), 2.0**level),
        jnp.tile(jnp.array(RANGES[level], float), (logits.size, 1)),
        inside(logits.shape, level_size(extent, level)).ravel(),
        logits.ravel(),
        distances.reshape(-1, 4),
    )


def joined(levels: list[Cells]) -> Cells:
    return jax.tree.map(lambda *each: jnp.concatenate(each), *levels)


def propose(levels: list[Cells], candidates: int, limit: int) -> Proposals:
    """The first `limit` that NMS leaves of each level's best `candidates`. They are not clipped."""
    parts = []
    for level in lax.stop_gradient(levels):
        hot = level.valid & (nn.sigmoid(level.logits) > _FAINT)
        logits, top = best(jnp.where(hot, level.logits, -jnp.inf), candidates)
        reach = level.distances[top] * level.strides[top]
        first, last = level.centres[top] - reach[:, :2], level.centres[top] + reach[:, 2:]
        parts.append(
            (jnp.hstack([first, jnp.maximum(last, first + 0.01)]), logits, logits > -jnp.inf)
        )
    boxes, logits, valid = map(jnp.concatenate, zip(*parts, strict=True))
    return survivors(Proposals(boxes, logits, valid), _NMS, limit)


def targets(cells: Cells, truth: Truth) -> Targets:
    """Every object warms all levels. It has a peak and is regressed on its own levels alone."""
    boxes = jnp.where(truth.valid[:, None], truth.boxes, 0)
    centres, radii = (
        (boxes[:, :2] + boxes[:, 2:]) / 2,
        jnp.hypot(*(boxes[:, 2:] - boxes[:, :2]).T) / 2,
    )
    points, strides = cells.centres[:, None], cells.strides[:, None]
    real = cells.valid[:, None] & truth.valid
    belongs = real & (cells.ranges[:, :1] <= radii) & (radii <= cells.ranges[:, 1:])
    from_peak = jnp.abs(jnp.floor(points / strides) - jnp.floor(centres / strides)).max(axis=2)
    spread = jnp.maximum(2 * area(boxes) / 81, 16)
    far = jnp.where(from_peak > 0, jnp.square(points - centres).sum(axis=2) / spread, 0)
    heat = jnp.exp(-far.min(axis=1, where=real, initial=jnp.inf))
    within = ((boxes[:, :2] < points) & (points < boxes[:, 2:])).all(axis=2)
    candidate = belongs & within & (from_peak <= 1)
    nearest, regressed = boxes[jnp.where(candidate, far, jnp.inf).argmin(axis=1)], candidate.any(1)
    distances = (nearest - jnp.tile(cells.centres, 2)) * _OUTWARDS / cells.strides
    return Targets(
        jnp.where(heat < _FAINT, 0, heat),
        jnp.sum(belongs & (from_peak == 0), axis=1),
        regressed,
        jnp.where(regressed[:, None], distances, 0),
    )


def losses(cells: Cells, wanted: Targets) -> dict[str, tuple[Array, Array]]:
    """The focal losses of the heat and the GIoU loss, each as a sum and the count to divide by."""
    p = jnp.clip(nn.sigmoid(jnp.where(cells.valid, cells.logits, 0)), _FAINT, 1 - _FAINT)
    missed = -wanted.peaks * (1 - p) ** 2 * jnp.log(p)
    false = -((1 - wanted.heat) ** 4) * p**2 * jnp.log1p(-p)
    ours, theirs = (
        jnp.where(wanted.regressed[:, None], each.distances, 1) * _OUTWARDS
        for each in (cells, wanted)
    )
    common = overlap(ours, theirs).intersection
    union = area(ours) + area(theirs) - common
    hull = area(jnp.maximum(ours * _OUTWARDS, theirs * _OUTWARDS) * _OUTWARDS)
    error = 1 - (common + 1) / (union + 1) + (hull - union) / hull
    peaks = wanted.peaks.sum()
    return {
        "loss_centernet_agn_pos": (0.125 * missed.sum(), peaks),
        "loss_centernet_agn_neg": (0.375 * false.sum(where=cells.valid & (p < _SURE)), peaks),
        "loss_centernet_loc": (error.sum(where=wanted.regressed), wanted.regressed.sum()),
    }
