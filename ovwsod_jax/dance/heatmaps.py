"""Class heatmaps learnt from tags alone, on the patch features of a frozen DINOv2.

1. A linear layer learns to tell the tags from an image's best few patches.
2. Its scores spread along a random walk between similar patches, from parts to whole objects.
3. The patches that are then clearly object or clearly background train a second linear layer,
   which has a background class. Its probabilities, after one more step, are the heatmaps.

Features are streamed, and the second layer's sample has a fixed size, so memory is bounded.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float
from tqdm import tqdm

from ovwsod_jax.data.cache import Entry, Store
from ovwsod_jax.data.canvases import pad
from ovwsod_jax.data.parallel import prefetch
from ovwsod_jax.data.records import Record

_BAGS, _BAG_PATCHES = 16, 512
_SAMPLE_PATCHES, _PATCH_BATCH = 1 << 17, 2048
_PRIOR_LOGIT = -3.0
_NARROWING = 0.3


class Linear(NamedTuple):
    kernel: Float[Array, "D K"]
    bias: Float[Array, " K"]

    def __call__(self, x: Float[Array, "*N D"]) -> Float[Array, "*N K"]:
        return x.astype(jnp.float32) @ self.kernel + self.bias


@dataclass(frozen=True)
class Recipe:
    """The settings of `config.heatmaps.recipe`.

    Attributes:
      steps: Updates of each linear layer.
      top_share: The share of an image's patches that must explain a tag.
      sharpness: The inverse temperature of the walk, on cosine similarities.
      walk: Its steps for the first layer's scores.
      sure: Patches above this share of a class's peak are that class to the second layer.
      unsure: Patches below this for every class are background.
    """

    steps: int
    top_share: float
    sharpness: float
    walk: int
    sure: float
    unsure: float


class Learner:
    def __init__(
        self, recipe: Recipe, features: Store, records: Sequence[Record], classes: Sequence[str]
    ) -> None:
        self._recipe, self._features, self._records = recipe, features, records
        self._classes = classes
        sample = records[:: -(-len(records) // 64)]
        patches = np.concatenate([self._patches(record)[::3] for record in sample])
        self._mean = patches.mean(axis=0, dtype=np.float32)
        self._deviation = patches.std(axis=0, dtype=np.float32) + 1e-6

    def heatmaps(self, records: Sequence[Record]) -> Iterator[Entry]:
        """Learns, then yields {"classes": [k], "maps": [k, h, w] in 0 to 1} for each record."""
        layer = self._learn_patches(self._learn_tags())

        def entry(record: Record) -> Entry:
            grid, tags = self._features[record]["map"], self._tags(record)
            heat = _on_patches(_final_heat, layer, grid, tags, self._recipe.sharpness)
            maps = heat.T[tags].reshape(-1, *grid.shape[:2])
            return {"classes": np.flatnonzero(tags), "maps": maps.astype(np.float16)}

        return prefetch(entry, records)

    def _learn_tags(self) -> Linear:
        top = max(round(self._recipe.top_share * _BAG_PATCHES), 1)

        def bags(step: int) -> tuple[np.ndarray, np.ndarray, float]:
            rng = np.random.default_rng(step)
            chosen = [self._records[i] for i in rng.integers(len(self._records), size=_BAGS)]
            patches = [rng.choice(self._patches(record), _BAG_PATCHES) for record in chosen]
            tags = np.stack([self._tags(record) for record in chosen])
            return np.stack(patches), tags, min(step / (_NARROWING * self._recipe.steps), 1.0)

        def loss(logits: Float[Array, "B T C"], tags: Bool[Array, "B C"], focus: Array) -> Array:
            logits = logits.mT + _PRIOR_LOGIT
            # Starting from the best patches would lock onto whichever happened to lead at first,
            # so the pooling narrows to them from the mean of all.
            best = jax.lax.top_k(logits, top)[0].mean(axis=2)
            best = focus * best + (1 - focus) * logits.mean(axis=2)
            # Every patch of an image that lacks a tag is a negative.
            absent = jnp.where(tags, 0, jax.nn.softplus(logits).mean(axis=2))
            return jnp.mean(optax.sigmoid_binary_cross_entropy(best, tags) + absent)

        batches = prefetch(bags, range(self._recipe.steps))
        return self._fit("learning tags", loss, batches, len(self._classes), 2e-3, 3.0)

    def _learn_patches(self, first: Linear) -> Linear:
        recipe, background = self._recipe, len(self._classes)
        quota = int(np.clip(_SAMPLE_PATCHES // len(self._records), 1, 256))

        def sample(i: int) -> tuple[np.ndarray, np.ndarray]:
            grid, tags = self._features[self._records[i]]["map"], self._tags(self._records[i])
            heat = _on_patches(_seed_heat, first, grid, tags, recipe.sharpness, recipe.walk)
            peak = heat.max(axis=1)
            clear = np.flatnonzero((peak > recipe.sure) | (peak < recipe.unsure))
            chosen = np.random.default_rng(i).permutation(clear)[:quota]
            labels = np.where(peak > recipe.sure, heat.argmax(axis=1), background)
            return grid.reshape(len(heat), -1)[chosen], labels[chosen]

        images = range(len(self._records))
        samples = tqdm(
            prefetch(sample, images), "seeds", len(images), unit=" images", mininterval=1
        )
        patches, labels = map(np.concatenate, zip(*samples, strict=True))
        draws = np.random.default_rng(0).integers(len(labels), size=(recipe.steps, _PATCH_BATCH))

        def loss(logits: Array, labels: Array) -> Array:
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        batches = ((patches[draw], labels[draw]) for draw in draws)
        return self._fit("learning patches", loss, batches, background + 1, 3e-3, 0.0)

    def _fit(
        self,
        name: str,
        loss: Callable[..., Array],
        batches: Iterable[tuple],
        outputs: int,
        rate: float,
        decay: float,
    ) -> Linear:
        """Trains a layer on standardised features, and returns it for raw ones.

        A batch is the features, then the further arguments of `loss`.
        """
        schedule = optax.cosine_decay_schedule(rate, self._recipe.steps)
        adam = optax.adamw(schedule, weight_decay=decay, mask=lambda _: Linear._make((True, False)))

        def raw(layer: Linear) -> Linear:
            kernel = layer.kernel / self._deviation[:, None]
            return Linear(kernel, layer.bias - self._mean @ kernel)

        @jax.jit
        def update(layer: Linear, state: optax.OptState, x: Array, *rest: Array) -> tuple:
            grads = jax.grad(lambda layer: loss(raw(layer)(x), *rest))(layer)
            updates, state = adam.update(grads, state, layer)
            return optax.apply_updates(layer, updates), state

        layer = Linear(jnp.zeros((len(self._mean), outputs)), jnp.zeros(outputs))
        state = adam.init(layer)
        for batch in tqdm(batches, name, self._recipe.steps, unit=" steps", mininterval=1):
            layer, state = update(layer, state, *batch)
        return raw(layer)

    def _patches(self, record: Record) -> Float[np.ndarray, "T D"]:
        grid = self._features[record]["map"]
        return grid.reshape(-1, grid.shape[2])

    def _tags(self, record: Record) -> Bool[np.ndarray, " C"]:
        return np.isin(self._classes, record.tags)


def _on_patches(
    heat: Callable[..., Array], layer: Linear, grid: np.ndarray, tags: np.ndarray, *settings: float
) -> Float[np.ndarray, "T C"]:
    """Runs `heat` on a ragged grid, padded so that few sizes are compiled."""
    count = grid.shape[0] * grid.shape[1]
    slots = -(-count // 256) * 256
    patches, valid = pad(grid.reshape(count, -1), [slots]), np.arange(slots) < count
    return np.asarray(heat(layer, patches, valid, tags, *settings))[:count]


@jax.jit
def _seed_heat(
    layer: Linear, patches: Array, valid: Array, tags: Array, sharpness: float, steps: int
) -> Float[Array, "T C"]:
    return _spread(layer(patches), patches, valid, sharpness, steps) * tags


@jax.jit
def _final_heat(
    layer: Linear, patches: Array, valid: Array, tags: Array, sharpness: float
) -> Float[Array, "T C"]:
    probabilities = jax.nn.softmax(layer(patches), where=jnp.append(tags, True))
    return _spread(probabilities[:, :-1], patches, valid, sharpness, 1)


def _spread(
    scores: Float[Array, "T C"],
    patches: Float[Array, "T D"],
    valid: Bool[Array, " T"],
    sharpness: float,
    steps: int,
) -> Float[Array, "T C"]:
    """Averages scores along a random walk between similar patches, and stretches them to 0 to 1."""
    patches = patches.astype(jnp.float32)
    unit = patches / (jnp.linalg.norm(patches, axis=1, keepdims=True) + 1e-6)
    walk = jax.nn.softmax(sharpness * (unit @ unit.T), where=valid)
    scores = jax.lax.fori_loop(0, steps, lambda _, each: walk @ each, scores)
    scores -= scores.min(axis=0, where=valid[:, None], initial=jnp.inf)
    return scores / (scores.max(axis=0, where=valid[:, None], initial=0) + 1e-5)
