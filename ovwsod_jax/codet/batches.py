"""Training batches. Each is a pure function of the seed, its stage and its step in that stage."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import PyTree
from ml_collections import ConfigDict

from ovwsod_jax.codet import examples
from ovwsod_jax.codet.examples import Batch, Boxed, Captioned, Source, View
from ovwsod_jax.codet.groups import Groups, repeated
from ovwsod_jax.codet.settings import box_steps
from ovwsod_jax.data.canvases import stack
from ovwsod_jax.data.embeddings import EmbeddingStore, unit_rows
from ovwsod_jax.data.order import Order
from ovwsod_jax.data.records import Objects, Record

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

    def __call__(
        self,
        records: Sequence[Record],
        share: _Share,
        make: Callable[[int, View, bool, np.random.Generator], PyTree],
    ) -> PyTree:
        canvas, count = self._canvases.fit(self._source.need(records)), len(records) // share.hosts
        rows = []
        for row in range(share.host * count, (share.host + 1) * count):
            rng = np.random.default_rng([*share.seed, row + 1])
            start, flip = row - row % self._block_size, bool(rng.random() < 0.5)
            block = records[start : start + self._block_size]
            rows.append(make(row, self._source.view(records[row], canvas, block, flip), flip, rng))
        return stack(rows)


class BoxedBatches:
    def __init__(
        self,
        config: ConfigDict,
        source: Source,
        read_objects: Callable[[Record], Objects],
        classes: Sequence[str],
    ) -> None:
        self._train, self._read, self._group = (
            config.train,
            read_objects,
            config.discovery.group_size,
        )
        self._source, self._rows = source, _Rows(source, config.train.block_size)
        self._labels = {name: label for label, name in enumerate(classes)}
        size, threshold = config.train.batch_size, config.train.repeat_threshold
        epoch = repeated(source.records, threshold, config.seed)
        self._alone = Order(epoch, size * config.train.box_stage_factor, config.seed)
        self._mixed = Order(epoch, size, config.seed + 1)
        self._groups = Groups(source.records, lambda record: record.tags, threshold)

    def alone(self, step: int, share: _Share) -> Boxed:
        return self._examples(self._alone[step], share)

    def mixed(self, step: int, luck: float, share: _Share) -> Boxed:
        if not self._train.class_groups:
            return self._examples(self._mixed[step], share)
        rng = np.random.default_rng([*share.seed, 0])
        return self._examples(
            self._groups.draw(rng, luck, self._train.batch_size, self._group), share
        )

    def _examples(self, records: Sequence[Record], share: _Share) -> Boxed:
        def make(row: int, view: View, flip: bool, rng: np.random.Generator) -> Boxed:
            record = records[row]
            objects = self._read(record)
            boxes = examples.place(objects.boxes, record.size, self._source.size(record), flip)
            labels = [self._labels[name] for name in objects.names]
            seed: Any = rng.integers(1 << 32, dtype=np.uint32)
            return Boxed(view, examples.make_truth(boxes, labels, self._train.object_slots), seed)

        return self._rows(records, share, make)


class CaptionedBatches:
    def __init__(
        self,
        config: ConfigDict,
        source: Source,
        concepts: Sequence[str],
        embeddings: EmbeddingStore | None,
    ) -> None:
        self._rows = _Rows(source, config.train.caption_block_size)
        self._groups = Groups(source.records, lambda record: record.mentions)
        self._labels = {name: label for label, name in enumerate(concepts)}
        self._count = config.train.batch_size * config.train.caption_ratio
        self._group, self._embeddings = config.discovery.group_size, embeddings

    def __call__(self, luck: float, share: _Share) -> Captioned:
        rng, size = np.random.default_rng([*share.seed, 0]), self._group
        records = self._groups.draw(rng, luck, self._count, size)
        # Any concept that a group shares may be taught, not only the one that it was drawn for.
        tags = [set(record.tags) for record in records]
        common = [sorted(set.intersection(*tags[i : i + size])) for i in range(0, len(tags), size)]
        taught = [self._labels[names[rng.integers(len(names))]] for names in common]

        def make(row: int, view: View, _: bool, rng: np.random.Generator) -> Captioned:
            mentioned = np.zeros(len(self._labels), bool)
            mentioned[[self._labels[name] for name in tags[row]]] = True
            fields: list[Any] = [view, np.int32(taught[row // size]), mentioned, None]
            if self._embeddings:
                fields[-1] = unit_rows(rng.choice(self._embeddings[records[row].captions]["rows"]))
            return Captioned(*fields)

        return self._rows(records, share, make)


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
