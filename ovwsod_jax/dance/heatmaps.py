"""Class heatmaps learnt from tags alone, on the patch features of a frozen DINOv2.

1. A linear layer learns to tell the tags from an image's best few patches.
2. Its scores spread along a random walk between similar patches, from parts to whole objects,
   and fade where the walk ends on the image's border, as it does from sky, water or road.
3. The patches that are then clearly object or clearly background train a small network, which
   has a background class. Its probabilities, smoothed along the image's edges, are the heatmaps.
4. In each further round, those heatmaps train a new network.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float
from PIL import Image

from ovwsod_jax.dance.probes import Lesson, Probe, Trainer
from ovwsod_jax.data.cache import Entry
from ovwsod_jax.data.canvases import pad
from ovwsod_jax.data.images import read_image, resize
from ovwsod_jax.data.parallel import prefetch
from ovwsod_jax.data.records import Record
from ovwsod_jax.ops.compiling import jit

# The side of a patch, in the pixels of a heatmap.
CELL = 4
_BAGS, _BAG_PATCHES, _HIDDEN = 16, 512, 128
_PRIOR_LOGIT = -3.0
_NARROWING = 0.3
# Those of `Recipe.sure` and `Recipe.unsure` for heatmaps, which are crisper than the first scores.
_LATER_THRESHOLDS = 0.6, 0.3
_COLOUR_STEP = 6.0

# One for each of an image's tags, from 0 to 1.
_Maps = Float[np.ndarray, "k h w"]


@dataclass(frozen=True)
class Recipe:
    """The settings of `config.heatmaps.recipe`.

    Attributes:
      steps: Updates of each network.
      top_share: The share of an image's patches that must explain a tag.
      sharpness: The inverse temperature of the walk, on cosine similarities.
      walk: Its steps for the first layer's scores.
      border: How strongly those fade for patches that are like the image's border.
      sure: Patches above this share of a class's peak are that class in the first round.
      unsure: Patches below this for every class are background.
      rounds: How many networks learn, each from the last.
      smoothing: How far heat flows between pixels of one colour; 0 for not at all.
    """

    steps: int
    top_share: float
    sharpness: float
    walk: int
    border: float
    sure: float
    unsure: float
    rounds: int
    smoothing: float


class Learner:
    def __init__(self, recipe: Recipe, trainer: Trainer) -> None:
        self._recipe, self._trainer = recipe, trainer

    def heatmaps(self, records: Sequence[Record]) -> Iterator[Entry]:
        """Learns, then yields {"classes": [k], "maps": [k, h, w] in 0 to 1} for each record."""
        maps: Callable[[Record], _Maps] = functools.partial(self._seeds, self._learn_tags())
        thresholds = self._recipe.sure, self._recipe.unsure
        for _ in range(self._recipe.rounds):
            maps = functools.partial(self._maps, self._learn_patches(maps, *thresholds))
            thresholds = _LATER_THRESHOLDS

        def entry(record: Record) -> Entry:
            classes = np.flatnonzero(self._tags(record))
            return {"classes": classes, "maps": maps(record).astype(np.float16)}

        return prefetch(entry, records)

    def _learn_tags(self) -> Probe:
        trainer, top = self._trainer, max(round(self._recipe.top_share * _BAG_PATCHES), 1)

        def bags(step: int) -> tuple[np.ndarray, np.ndarray, float]:
            rng = np.random.default_rng(step)
            chosen = [trainer.taught[i] for i in rng.integers(len(trainer.taught), size=_BAGS)]
            patches = [rng.choice(trainer.patches(record), _BAG_PATCHES) for record in chosen]
            tags = np.stack([self._tags(record) for record in chosen])
            return np.stack(patches), tags, min(step / (_NARROWING * trainer.steps), 1.0)

        def loss(logits: Float[Array, "B T C"], tags: Bool[Array, "B C"], focus: Array) -> Array:
            logits = logits.mT + _PRIOR_LOGIT
            # Starting from the best patches would lock onto whichever happened to lead at first,
            # so the pooling narrows to them from the mean of all.
            best = jax.lax.top_k(logits, top)[0].mean(axis=2)
            best = focus * best + (1 - focus) * logits.mean(axis=2)
            # Every patch of an image that lacks a tag is a negative.
            absent = jnp.where(tags, 0, jax.nn.softplus(logits).mean(axis=2))
            return jnp.mean(optax.sigmoid_binary_cross_entropy(best, tags) + absent)

        batches = prefetch(bags, range(trainer.steps))
        return trainer.fit("learning tags", loss, batches, [len(trainer.classes)], 2e-3, 3.0)

    def _learn_patches(self, maps: Callable[[Record], _Maps], sure: float, unsure: float) -> Probe:
        trainer, background = self._trainer, len(self._trainer.classes)

        def teach(record: Record) -> Lesson:
            grid = trainer.features[record]["map"]
            coarse = [_resized(each, grid.shape[:2], Image.Resampling.BOX) for each in maps(record)]
            heat = np.array([*coarse, np.zeros(grid.shape[:2])]).reshape(len(coarse) + 1, -1)
            peak, own = heat.max(axis=0), np.flatnonzero(np.append(self._tags(record), True))
            labels = np.where(peak > sure, own[heat.argmax(axis=0)], background)
            # Small objects would otherwise hardly ever be drawn.
            odds = ((peak > sure) | (peak < unsure)) * np.bincount(labels)[labels] ** -0.5
            return grid.reshape(len(peak), -1), labels, odds

        def loss(logits: Array, labels: Array) -> Array:
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        batches = trainer.sampled("seeds", teach)
        return trainer.fit("learning patches", loss, batches, [_HIDDEN, background + 1], 3e-3)

    def _seeds(self, probe: Probe, record: Record) -> _Maps:
        recipe = self._recipe
        return self._on_patches(_seed_heat, probe, record, recipe.walk, recipe.border)

    def _maps(self, probe: Probe, record: Record) -> _Maps:
        import cv2

        coarse = self._on_patches(_final_heat, probe, record)
        size = CELL * coarse.shape[1], CELL * coarse.shape[2]
        maps = [_resized(each, size, Image.Resampling.BILINEAR) for each in coarse]
        if self._recipe.smoothing and maps:
            settings = self._recipe.smoothing, _COLOUR_STEP
            guide = resize(read_image(record.image), size)
            maps = list(
                map(cv2.ximgproc.createFastGlobalSmootherFilter(guide, *settings).filter, maps)
            )
        return np.reshape([each / max(each.max(), 1e-3) for each in maps], (-1, *size))

    def _on_patches(
        self, heat: Callable[..., Array], probe: Probe, record: Record, *settings: float
    ) -> _Maps:
        """Runs `heat` on a ragged grid, padded so that few sizes are compiled."""
        grid, tags = self._trainer.features[record]["map"], self._tags(record)
        (height, width, _), inner = grid.shape, np.zeros(grid.shape[:2], bool)
        count, inner[1:-1, 1:-1] = height * width, True
        slots = -(-count // 256) * 256
        patches, edge = (pad(x, [slots]) for x in (grid.reshape(count, -1), ~inner.ravel()))
        inputs = patches, np.arange(slots) < count, edge, tags, self._recipe.sharpness
        return (
            np.asarray(heat(probe, *inputs, *settings))[:count].T[tags].reshape(-1, height, width)
        )

    def _tags(self, record: Record) -> Bool[np.ndarray, " C"]:
        return np.isin(self._trainer.classes, record.tags)


def _resized(heat: np.ndarray, size: Sequence[int], how: Image.Resampling) -> np.ndarray:
    return np.asarray(Image.fromarray(heat).resize((size[1], size[0]), how))


@jit
def _seed_heat(
    probe: Probe,
    patches: Array,
    valid: Array,
    edge: Array,
    tags: Array,
    sharpness: float,
    steps: int,
    border: float,
) -> Float[Array, "T C"]:
    walk = _walk(patches, valid, sharpness)
    scores = jax.lax.fori_loop(0, steps, lambda _, each: walk @ each, probe(patches))
    outside = walk @ (walk @ (edge / edge.mean(where=valid)))
    return _stretched(_stretched(scores, valid) * jnp.exp(-border * outside)[:, None], valid)


@jit
def _final_heat(
    probe: Probe, patches: Array, valid: Array, edge: Array, tags: Array, sharpness: float
) -> Float[Array, "T C"]:
    probabilities = jax.nn.softmax(probe(patches), where=jnp.append(tags, True))
    return _stretched(_walk(patches, valid, sharpness) @ probabilities[:, :-1], valid)


def _walk(
    patches: Float[Array, "T D"], valid: Bool[Array, " T"], sharpness: float
) -> Float[Array, "T T"]:
    """One step of a random walk between similar patches."""
    patches = patches.astype(jnp.float32)
    unit = patches / (jnp.linalg.norm(patches, axis=1, keepdims=True) + 1e-6)
    return jax.nn.softmax(sharpness * (unit @ unit.T) + jnp.where(valid, 0, -1e30))


def _stretched(scores: Float[Array, "T C"], valid: Bool[Array, " T"]) -> Float[Array, "T C"]:
    scores -= scores.min(axis=0, where=valid[:, None], initial=jnp.inf)
    return scores / (scores.max(axis=0, where=valid[:, None], initial=0) + 1e-5)
