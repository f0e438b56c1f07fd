"""Training batches. Each is a pure function of the seed, its stage and its step in that stage."""

import collections
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int, PyTree
from ml_collections import ConfigDict

from ovwsod_jax.codet import examples
from ovwsod_jax.codet.examples import Batch, Boxed, Captioned, Truth, View
from ovwsod_jax.codet.groups import Groups, repeated
from ovwsod_jax.codet.model import stage_count
from ovwsod_jax.codet.settings import box_steps
from ovwsod_jax.codet.source import Place, Source
from ovwsod_jax.data.canvases import stack
from ovwsod_jax.data.embeddings import EmbeddingStore, unit_rows
from ovwsod_jax.data.order import Order
from ovwsod_jax.data.outlines import outline
from ovwsod_jax.data.records import Dataset, Record

# One for each orientation. A step is compiled for each pair of canvases that it meets.
_CANVASES = 2


class _Share(NamedTuple):
    """One host's part of a step, whose random numbers start from `seed`."""

    seed: tuple[int, ...]
    host: int
    hosts: int


class _Rows:
    """Turns the records of a step into one host's stacked examples."""

    def __init__(self, source: Source, block_size: int) -> None:
        self._source, self._block_size = source, block_size
        self._canvases = source.canvases(_CANVASES)

    def shapes(self, rows: PyTree) -> list[PyTree]:
        images = self._canvases.of(rows.view.image)
        return [rows._replace(view=rows.view._replace(image=image)) for image in images]

    def __call__(
        self,
        records: Sequence[Record],
        share: _Share,
        make: Callable[[int, Place, View, np.random.Generator], PyTree],
    ) -> PyTree:
        rngs = [np.random.default_rng([*share.seed, row + 1]) for row in range(len(records))]
        places = list(map(self._source.place, records, rngs, strict=True))
        canvas, count = self._canvases.fit(self._source.need(places)), len(records) // share.hosts
        rows = []
        for row in range(share.host * count, (share.host + 1) * count):
            start = row - row % self._block_size
            view = self._source.view(places[row], canvas, places[start : start + self._block_size])
            rows.append(make(row, places[row], view, rngs[row]))
        return stack(rows)


class BoxedBatches:
    """`sources` are those of the box-supervised stage and of the CoDet stage."""

    def __init__(
        self,
        config: ConfigDict,
        dataset: Dataset,
        sources: Sequence[Source],
        classes: Sequence[str],
    ) -> None:
        self._config, self._dataset, train = config, dataset, config.train
        self.rows = [_Rows(source, train.block_size) for source in sources]
        self._labels = {name: label for label, name in enumerate(classes)}
        epoch = repeated(dataset.records, train.repeat_threshold, config.seed)
        self._alone = Order(epoch, train.batch_size * train.box_stage_factor, config.seed)
        self._mixed = Order(epoch, train.batch_size, config.seed + 1)
        self._groups = Groups(dataset.records, lambda record: record.tags, train.repeat_threshold)
        counts = collections.Counter(tag for record in dataset.records for tag in record.tags)
        listed = config.loss.listed_counts and dataset.federation and dataset.federation.images
        self._weights = [
            np.sqrt([each.get(name, 0) for name in classes]) for each in (listed or counts, counts)
        ]

    def alone(self, step: int, share: _Share) -> Boxed:
        return self._examples(self._alone[step], 0, share)

    def mixed(self, step: int, luck: float, share: _Share) -> Boxed:
        train, rng = self._config.train, np.random.default_rng([*share.seed, 0])
        if not train.class_groups:
            return self._examples(self._mixed[step], 1, share)
        records = self._groups.draw(rng, luck, train.batch_size, self._config.discovery.group_size)
        return self._examples(records, 1, share)

    def _examples(self, records: Sequence[Record], stage: int, share: _Share) -> Boxed:
        config = self._config

        def make(row: int, place: Place, view: View, rng: np.random.Generator) -> Boxed:
            fields: list[Any] = [view, self._truth(place), _seed(rng), None]
            if count := config.loss.federated:
                rng = np.random.default_rng([*share.seed, 0, row // config.train.block_size + 1])
                draws = [
                    _draw(rng, self._weights[stage], count) for _ in range(stage_count(config))
                ]
                fields[-1] = np.stack(draws)
            return Boxed(*fields)

        return self.rows[stage](records, share, make)

    def _truth(self, place: Place) -> Truth:
        assert self._dataset.read_objects
        objects, train, outlines = (
            self._dataset.read_objects(place.record),
            self._config.train,
            None,
        )
        objects = objects._replace(boxes=place.boxes(objects.boxes))
        ignored = objects.boxes[objects.difficult] if self._config.loss.ignore_difficult else None
        objects = examples.usable(objects, place.size)
        if objects.masks is not None:
            outlines = outline(objects.masks, place.points, train.vertex_slots)
        labels = [self._labels[name] for name in objects.names]
        return examples.make_truth(objects.boxes, labels, train.object_slots, outlines, ignored)


class CaptionedBatches:
    def __init__(
        self,
        config: ConfigDict,
        source: Source,
        concepts: Sequence[str],
        embeddings: EmbeddingStore | None,
    ) -> None:
        self._config, self._embeddings = config, embeddings
        self.rows = _Rows(source, config.train.caption_block_size)
        self._groups = Groups(source.records, lambda record: record.mentions)
        self._labels = {name: label for label, name in enumerate(concepts)}

    def __call__(self, luck: float, share: _Share) -> Captioned:
        config, rng = self._config, np.random.default_rng([*share.seed, 0])
        size, count = (
            config.discovery.group_size,
            config.train.batch_size * config.train.caption_ratio,
        )
        records = self._groups.draw(rng, luck, count, size)
        # Any concept that a group shares may be taught, not only the one that it was drawn for.
        tags = [set(record.tags) for record in records]
        common = [sorted(set.intersection(*tags[i : i + size])) for i in range(0, len(tags), size)]
        taught = [
            [self._labels[names[rng.integers(len(names))]] for _ in range(stage_count(config))]
            for names in common
        ]

        def make(row: int, _: Place, view: View, rng: np.random.Generator) -> Captioned:
            own, caption = [self._labels[name] for name in tags[row]], None
            if self._embeddings:
                caption = unit_rows(rng.choice(self._embeddings[records[row].captions]["rows"]))
            concepts = np.array(taught[row // size], np.int32)
            counted = np.stack([self._counted(own, each, rng) for each in concepts.tolist()])
            fields: list[Any] = [view, concepts, counted, caption, _seed(rng)]
            return Captioned(*fields)

        return self.rows(records, share, make)

    def _counted(self, own: list[int], concept: int, rng: np.random.Generator) -> np.ndarray:
        """All concepts, or for the federated loss an image's `own`, topped up at random."""
        settings, counted = self._config.loss, np.ones(len(self._labels), bool)
        if settings.federated:
            others = rng.permutation(np.setdiff1d(np.arange(len(counted)), own))
            counted[others[max(settings.federated - len(own), 0) :]] = False
        counted[own] = not settings.mask_mentioned
        counted[concept] = True
        return counted


def _seed(rng: np.random.Generator) -> np.uint32:
    return rng.integers(1 << 32, dtype=np.uint32)


def _draw(
    rng: np.random.Generator, weights: Float[np.ndarray, " K"], count: int
) -> Int[np.ndarray, " n"]:
    """`count` classes by their weights, without replacement, and then -1 if they run out."""
    order = np.argsort(-weights / rng.exponential(size=len(weights)))[:count]
    order = order[weights[order] > 0]
    return np.pad(order, (0, count - len(order)), constant_values=-1).astype(np.int32)


class TrainingBatches:
    def __init__(
        self, config: ConfigDict, boxed: BoxedBatches, captioned: CaptionedBatches | None
    ) -> None:
        self._seed, self._box_steps = config.seed, box_steps(config)
        self._boxed, self._captioned = boxed, captioned

    def __call__(self, step: int, host: int = 0, hosts: int = 1) -> Batch:
        def share(stream: int) -> _Share:
            return _Share((self._seed, stream, step), host, hosts)

        if step < self._box_steps:
            return Batch(self._boxed.alone(step, share(0)))
        assert self._captioned
        step -= self._box_steps
        # One number turns both kinds, so that few steps pair a wide canvas with a tall one.
        luck = np.random.default_rng(share(1).seed).random()
        return Batch(self._boxed.mixed(step, luck, share(2)), self._captioned(luck, share(3)))

    def shapes(self, batch: Batch) -> list[Batch]:
        if not (batch.captioned and self._captioned):
            return list(map(Batch, self._boxed.rows[0].shapes(batch.boxed)))
        both = self._boxed.rows[1].shapes(batch.boxed), self._captioned.rows.shapes(batch.captioned)
        return [Batch(*pair) for pair in itertools.product(*both)]
