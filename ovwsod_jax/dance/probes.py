"""Small networks on single patches of a frozen backbone, and their training."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Shaped
from tqdm import tqdm

from ovwsod_jax.data.cache import Store
from ovwsod_jax.data.figures import take_turns
from ovwsod_jax.data.parallel import prefetch
from ovwsod_jax.data.records import Record
from ovwsod_jax.ops.compiling import jit

_SAMPLE_PATCHES, _PATCH_BATCH = 1 << 17, 1024
_FEWEST_IMAGES, _IMAGES_PER_CLASS = 2000, 50

Patches = Float[np.ndarray, "T D"]
# An image's patches, their targets, and the odds that each is drawn.
Lesson = tuple[Patches, Shaped[np.ndarray, "T ..."], Float[np.ndarray, " T"]]


class Probe(NamedTuple):
    """Dense layers with ReLUs between them. It takes NumPy's arrays or JAX's."""

    kernels: list[Any]
    biases: list[Any]

    def __call__(self, x: Any) -> Any:
        x = x.astype(np.float32) @ self.kernels[0] + self.biases[0]
        for kernel, bias in zip(self.kernels[1:], self.biases[1:], strict=True):
            x = x * (x > 0) @ kernel + bias
        return x


class Trainer:
    """Features are streamed, and samples have a fixed size, so time and memory are bounded.

    Attributes:
      taught: The records that samples are drawn from: a share that is even across the classes.
    """

    def __init__(
        self, features: Store, records: Sequence[Record], classes: Sequence[str], steps: int
    ) -> None:
        self.features, self.records, self.classes, self.steps = features, records, classes, steps
        count = max(_FEWEST_IMAGES, _IMAGES_PER_CLASS * len(classes))
        untagged = [record for record in records if not record.tags]
        self.taught = take_turns(records, classes, count) + untagged[: count // 4]
        some = records[:: -(-len(records) // 64)]
        patches = np.concatenate([self.patches(record)[::3] for record in some])
        self._mean = patches.mean(axis=0, dtype=np.float32)
        self._deviation = patches.std(axis=0, dtype=np.float32) + 1e-6

    def patches(self, record: Record) -> Patches:
        grid = self.features[record]["map"]
        return grid.reshape(-1, grid.shape[2])

    def sampled(
        self, name: str, teach: Callable[[Record], Lesson]
    ) -> Iterable[tuple[np.ndarray, np.ndarray]]:
        """Batches of patches and their targets."""
        quota = int(np.clip(_SAMPLE_PATCHES // len(self.taught), 1, 256))

        def sample(i: int) -> tuple[np.ndarray, np.ndarray]:
            patches, targets, odds = teach(self.taught[i])
            if not odds.any():
                return patches[:0], targets[:0]
            chosen = np.random.default_rng(i).choice(len(odds), quota, p=odds / odds.sum())
            return patches[chosen], targets[chosen]

        images = range(len(self.taught))
        samples = tqdm(prefetch(sample, images), name, len(images), unit=" images", mininterval=1)
        patches, targets = map(np.concatenate, zip(*samples, strict=True))
        size = self.steps * bool(len(targets)), _PATCH_BATCH
        draws = np.random.default_rng(0).integers(max(len(targets), 1), size=size)
        return ((patches[draw], targets[draw]) for draw in draws)

    def fit(
        self,
        name: str,
        loss: Callable[..., Array],
        batches: Iterable[tuple],
        widths: Sequence[int],
        rate: float,
        decay: float = 0.0,
        dropout: float = 0.0,
    ) -> Probe:
        """Trains layers of these `widths` on standardised features, and returns them for raw ones.

        A batch is the features, then the further arguments of `loss`.
        """
        schedule = optax.cosine_decay_schedule(rate, self.steps)
        adam = optax.adamw(schedule, weight_decay=decay, mask=lambda _: Probe._make((True, False)))

        def raw(probe: Probe) -> Probe:
            kernel = probe.kernels[0] / self._deviation[:, None]
            bias = probe.biases[0] - self._mean @ kernel
            return Probe([kernel, *probe.kernels[1:]], [bias, *probe.biases[1:]])

        @jit
        def update(probe: Probe, state: optax.OptState, kept: Array, x: Any, *rest: Any) -> tuple:
            x = self._mean + (x - self._mean) * kept / (1 - dropout) if dropout else x
            grads = jax.grad(lambda probe: loss(raw(probe)(x), *rest))(probe)
            updates, state = adam.update(grads, state, probe)
            return optax.apply_updates(probe, updates), state

        rng, inputs = np.random.default_rng(0), [len(self._mean), *widths[:-1]]
        kernels = [
            rng.normal(0, (3 * n) ** -0.5, (n, m)) for n, m in zip(inputs, widths, strict=True)
        ]
        kernels[-1] *= 0
        probe = jax.tree.map(jnp.float32, Probe(kernels, [np.zeros(m) for m in widths]))
        state = adam.init(probe)
        for batch in tqdm(batches, name, self.steps, unit=" steps", mininterval=1):
            kept = rng.random(batch[0].shape, np.float32) >= dropout if dropout else None
            probe, state = update(probe, state, kept, *batch)
        return jax.device_get(raw(probe))
