"""Training batches. Each, with its scale and canvas, is a pure function of the seed and step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int, PyTree
from ml_collections import ConfigDict
from scipy.special import expit

from ovwsod_jax.dance import examples
from ovwsod_jax.dance.examples import Supervision, View
from ovwsod_jax.dance.prepare import Prepared
from ovwsod_jax.data.canvases import Canvases, coarse_step, stack
from ovwsod_jax.data.images import Size, read_image, resize, scaled_size
from ovwsod_jax.data.order import Order
from ovwsod_jax.data.proposals import Proposals
from ovwsod_jax.data.records import Record
from ovwsod_jax.nets import backbones

_MOST_CANVASES = 16
_PLANNED_STEPS = 400
# Among more images than this, some likely reach `proposals.limit`, and counting would be slow.
_COUNTED_IMAGES = 20_000
# A proposal slot costs about as much as this many pixels of the canvas.
_SLOT_COST = 500


class Batch(NamedTuple):
    """`vote_weight` is SLV's trust in its voted boxes at this step."""

    view: View
    given: Supervision
    vote_weight: Float[Array, ""] | None = None


def vote_weights(config: ConfigDict, step: int, count: int) -> Any:
    if config.model.teacher != "slv":
        return None
    ramp = config.votes.ramp
    return np.full(
        count, expit((step - config.train.steps / 2) / ramp) if ramp else 0.5, np.float32
    )


class Source:
    """Images and their proposals at a wanted size. An image is pixels, or its cached map."""

    def __init__(self, config: ConfigDict, prepared: Prepared) -> None:
        kind = backbones.KINDS[config.model.backbone].module
        self._features, self._long_side = prepared.features, config.data.long_side
        self._prepared, self._limit = prepared, config.proposals.limit
        self._multiple = kind.multiple
        self._cell = kind.stride if prepared.features else 1

    def scaled(self, size: Size, short_side: int) -> Size:
        return scaled_size(size, short_side, self._long_side, self._multiple)

    def read(self, record: Record, size: Size) -> np.ndarray:
        if self._features:
            return self._features[record]["map"]
        return resize(read_image(record.image), size)

    def proposals(self, record: Record, size: Size, flip: bool) -> Proposals:
        original = self._prepared.proposals(record)
        return examples.scale_proposals(original, record.size, size, flip, self._limit)

    def slots(self, records: Sequence[Record]) -> int:
        most = max(len(self._prepared.proposals(record).boxes) for record in records)
        return min(most, self._limit)

    def need(self, sizes: Sequence[Size], slots: int) -> Int[np.ndarray, " 3"]:
        """The smallest (height, width, slots) that holds them all."""
        return np.append(np.max(sizes, axis=0) // self._cell, slots)

    def canvases(
        self, needs: Sequence[np.ndarray], min_saving: float, coarse: bool = False
    ) -> Canvases:
        """`coarse` ones are likely to serve other images too, which spares compiling again."""
        step = 4 if self._features else 2 * self._multiple if self._multiple > 1 else 16
        return Canvases(
            np.array(needs),
            (coarse_step(self._multiple),) * 2 + (512,) if coarse else (step, step, 64),
            lambda shapes: shapes[:, 0] * shapes[:, 1] + _SLOT_COST * shapes[:, 2],
            _MOST_CANVASES,
            min_saving,
        )


class TrainingBatches:
    def __init__(self, config: ConfigDict, prepared: Prepared, classes: Sequence[str]) -> None:
        self._config, self._prepared, self._classes = config, prepared, classes
        self._source = Source(config, prepared)
        self._order = Order(prepared.records, config.train.batch_size, config.seed)
        limit = config.proposals.limit
        if not config.train.sample_proposals and len(prepared.records) <= _COUNTED_IMAGES:
            limit = self._source.slots(prepared.records)
        # Empty slots cost little, since the box head skips them, so all batches have as many.
        self._most = min(config.train.sample_proposals or limit, limit)
        needs = [self._plan(step)[2] for step in range(min(config.train.steps, _PLANNED_STEPS))]
        if config.train.steps > _PLANNED_STEPS:
            needs += self._worst_needs()
        self.canvases = self._source.canvases(needs, min_saving=0.003)

    def __call__(self, step: int, host: int = 0, hosts: int = 1) -> Batch:
        records, sizes, need = self._plan(step)
        shape = self.canvases.fit(need)
        block, share = self._config.train.block_size, len(records) // hosts
        rows = []
        for row in range(host * share, (host + 1) * share):
            start = row - row % block
            extent = tuple(np.max(sizes[start : start + block], axis=0))
            rng = np.random.default_rng([self._config.seed, step, row + 1])
            rows.append(self._example(records[row], sizes[row], extent, shape, rng))
        return stack(rows)._replace(vote_weight=vote_weights(self._config, step, share))

    def shapes(self, batch: PyTree) -> list[PyTree]:
        return [
            batch._replace(view=batch.view._replace(image=image))
            for image in self.canvases.of(batch.view.image)
        ]

    def _plan(self, step: int) -> tuple[list[Record], list[Size], np.ndarray]:
        records = self._order[step]
        rng = np.random.default_rng([self._config.seed, step, 0])
        short_side = int(rng.choice(self._config.train.short_sides))
        sizes = [self._source.scaled(record.size, short_side) for record in records]
        return records, sizes, self._source.need(sizes, self._most)

    def _worst_needs(self) -> list[np.ndarray]:
        """Room for any batch, in each orientation, since only the first steps are looked at."""
        short_side = max(self._config.train.short_sides)
        sizes: dict[bool, list[Size]] = {True: [], False: []}
        for size in {record.size for record in self._prepared.records}:
            sizes[size[1] > size[0]].append(self._source.scaled(size, short_side))
        return [self._source.need(group, self._most) for group in sizes.values() if group]

    def _example(
        self,
        record: Record,
        size: Size,
        extent: Size,
        shape: tuple[int, ...],
        rng: np.random.Generator,
    ) -> Batch:
        config, flip = self._config, bool(rng.random() < 0.5)
        proposals = self._source.proposals(record, size, flip)
        jittered = int(config.train.jittered * self._most) if config.train.sample_proposals else 0
        proposals = examples.sample_proposals(proposals, self._most - jittered, rng)
        proposals = examples.with_jittered(proposals, jittered, size, rng)
        image = self._source.read(record, size)[:, :: -1 if flip else 1]
        tags = np.isin(self._classes, record.tags)
        return Batch(
            examples.make_view(image, size, extent, proposals.boxes, shape),
            examples.make_supervision(proposals, tags, shape[2], config.train.cluster_slots),
        )
