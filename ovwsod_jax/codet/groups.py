"""Drawing images by category: groups that share a class or a concept, and repeat factors."""

import collections
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float

from ovwsod_jax.data.records import Record

# An image's repeats are rounded at random this many times, so that they average out.
_ROUNDINGS = 8


class Groups:
    """Each category has a pool of wide images and a pool of the others.

    The authors draw a category and then a pool. A step here has one orientation, so that it fills
    a canvas; drawing that first, and then categories given it, leaves every chance the same.
    """

    def __init__(
        self,
        records: Sequence[Record],
        entries: Callable[[Record], Sequence[str]],
        repeat_threshold: float = 0.0,
    ) -> None:
        """An image is listed once for each of its `entries`. With no threshold, all categories
        are equally likely."""
        pools: dict[str, tuple[list[Record], list[Record]]] = {}
        for record in records:
            for name in entries(record):
                pools.setdefault(name, ([], []))[record.wide].append(record)
        self.names = sorted(pools)
        self._pools = [pools[name] for name in self.names]
        sizes = np.array([list(map(len, pair)) for pair in self._pools])
        share = sizes.sum(axis=1) / sizes.sum()
        weight = share * _repeats(share, repeat_threshold) if repeat_threshold else share**0
        # By category, then by whether the pool is wide.
        self.chances = (weight / weight.sum() / sizes.sum(axis=1))[:, None] * sizes

    def draw(self, rng: np.random.Generator, luck: float, count: int, size: int) -> list[Record]:
        """`count` images in groups of `size`. `luck`, from 0 to 1, decides their orientation."""
        by_orientation = self.chances.sum(axis=0)
        wide = int(luck * by_orientation.sum() < by_orientation[1])
        chances = self.chances[:, wide] / by_orientation[wide]
        pools = [
            self._pools[c][wide] for c in rng.choice(len(chances), -(-count // size), p=chances)
        ]
        return [pool[i] for pool in pools for i in rng.integers(len(pool), size=size)][:count]


def repeat_factors(records: Sequence[Record], threshold: float) -> Float[np.ndarray, " N"]:
    """How often each image comes in an epoch: more than once if it has a rare class."""
    counts = collections.Counter(tag for record in records for tag in record.tags)
    rarest = np.array(
        [min(map(counts.__getitem__, record.tags), default=len(records)) for record in records]
    )
    return _repeats(rarest / len(records), threshold)


def repeated(records: Sequence[Record], threshold: float, seed: int) -> Sequence[Record]:
    if not threshold:
        return records
    luck = np.random.default_rng(seed).random((_ROUNDINGS, len(records)))
    counts = (repeat_factors(records, threshold) + luck).astype(int).sum(axis=0)
    return [record for record, count in zip(records, counts, strict=True) for _ in range(count)]


def _repeats(share: Float[np.ndarray, " N"], threshold: float) -> Float[np.ndarray, " N"]:
    return np.maximum(1, np.sqrt(threshold / share))
