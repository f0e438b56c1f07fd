"""From images and proposals to detections, with or without test-time augmentation (TTA)."""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Bool, Float, Int, PyTree
from ml_collections import ConfigDict

from ovwsod_jax.dance import examples
from ovwsod_jax.dance.batches import Source
from ovwsod_jax.dance.examples import View
from ovwsod_jax.dance.model import Network
from ovwsod_jax.dance.prepare import Prepared
from ovwsod_jax.data.canvases import pad, stack
from ovwsod_jax.data.images import Size, resize
from ovwsod_jax.data.order import alike_in_shape
from ovwsod_jax.data.parallel import prefetch
from ovwsod_jax.data.records import Found, Record
from ovwsod_jax.engine.mesh import per_image, place, shard
from ovwsod_jax.nets.weights import Params
from ovwsod_jax.ops.boxes import clip
from ovwsod_jax.ops.host_boxes import mirror, rescale
from ovwsod_jax.ops.nms import Detections, best, detect


class Regions(NamedTuple):
    """Every proposal's scores and boxes before NMS, in an image of `size`."""

    scores: Float[np.ndarray, "R C+1"]
    boxes: Float[np.ndarray, "R #C 4"]
    valid: Bool[np.ndarray, " R"]
    size: Int[np.ndarray, " 2"]


def view_sizes(config: ConfigDict, source: Source, record: Record) -> tuple[Size, list[Size]]:
    """The size at which an image is loaded, and that of each view. Odd views are mirrored."""
    base = source.scaled(record.size, config.eval.short_side)
    sides = config.eval.tta_short_sides if config.eval.tta else ()
    return base, [source.scaled(base, side) for side in sides for _ in range(2)] or [base]


def views_of(
    config: ConfigDict, source: Source, record: Record
) -> Iterator[tuple[np.ndarray, Size, Float[np.ndarray, "N 4"]]]:
    """The image, size and boxes of each view.

    Like the authors', views come from the loaded image and its truncated boxes, not the originals.
    """
    base, sizes = view_sizes(config, source, record)
    image, proposals = source.read(record, base), source.proposals(record, base, flip=False)
    resized = functools.cache(lambda size: image if size == base else resize(image, size))
    for i, size in enumerate(sizes):
        boxes = rescale(proposals.boxes, base, size)
        if i % 2:
            yield resized(size)[:, ::-1], size, mirror(boxes, size[1])
        else:
            yield resized(size), size, boxes


def score(
    network: Network, params: Params, view: View, rescored: int = 0, in_order: bool = False
) -> PyTree:
    """The fields of `Regions`.

    The best `rescored` proposals are scored and moved again, from where they were moved to, and
    the others are dropped. With `in_order` all are, so that each keeps its row.
    """
    predict, valid = network.scorer(params, view), view.valid
    scores, boxes = predict(view.boxes, valid)
    if rescored and network.heads.regressed:
        if boxes.shape[1] > 1:
            own = jax.nn.one_hot(scores[:, :-1].argmax(axis=1), boxes.shape[1])
            boxes = jnp.sum(own[..., None] * boxes, axis=1, keepdims=True)
        moved = clip(boxes[:, 0], view.size)
        if not in_order:
            highest, rows = best(jnp.where(valid, scores[:, :-1].max(axis=1), -1), rescored)
            moved, valid = moved[rows], highest >= 0
        scores, boxes = predict(moved, valid)
    return scores, boxes, valid, view.size


def select(settings: ConfigDict, regions: PyTree) -> Detections:
    """`settings` is `config.eval`."""
    scores, boxes, valid, size = regions
    return detect(
        boxes,
        scores[:, :-1],
        valid,
        size,
        score_threshold=settings.tta_score_threshold if settings.tta else settings.score_threshold,
        nms_threshold=settings.nms_threshold,
        limit=settings.detections,
        merge_above=settings.merge_above,
    )


class Predictor:
    """Runs one image on each device at a time. With `in_order`, a proposal keeps its row."""

    def __init__(
        self,
        config: ConfigDict,
        network: Network,
        params: Params,
        mesh: Mesh,
        in_order: bool = False,
    ) -> None:
        self._config, self._mesh, self.params = config, mesh, place(params, mesh)
        again = dict(rescored=config.eval.rescored, in_order=in_order or config.eval.tta)
        self.score = per_image(functools.partial(score, network, **again), mesh)
        self.select = per_image(lambda _, regions: select(config.eval, regions), mesh)

    def __call__(self, prepared: Prepared, coarse: bool = False) -> Iterator[tuple[int, Found]]:
        for group, regions in self.regions(prepared, coarse):
            for index, own, found in zip(group, regions, self.found(regions), strict=False):
                yield index, Found.of(found, own.size, prepared.records[index])

    def found(self, regions: Sequence[Regions]) -> list[Detections]:
        found = jax.device_get(self.select(None, shard(stack(regions), self._mesh)))
        return [jax.tree.map(operator.itemgetter(row), found) for row in range(len(regions))]

    def regions(
        self, prepared: Prepared, coarse: bool = False
    ) -> Iterator[tuple[list[int], list[Regions]]]:
        """Groups of record indices, and a `Regions` per device. A short group is filled up."""
        config, records = self._config, prepared.records
        source = Source(config, prepared._replace(features=None) if config.eval.tta else prepared)
        groups = alike_in_shape(records, self._mesh.size)
        needs = [self._needs(source, [records[i] for i in group]) for group in groups]
        canvases = source.canvases([need for each in needs for need in each], 0.02, coarse)

        def load(number: int) -> list[View]:
            batches = []
            images = (views_of(config, source, records[i]) for i in groups[number])
            for need, *views in zip(needs[number], *images, strict=True):
                shape = canvases.fit(need)
                padded = [examples.make_view(x, size, size, b, shape) for x, size, b in views]
                batches.append(shard(stack(padded), self._mesh))
            return batches

        for group, views in zip(groups, prefetch(load, range(len(groups))), strict=True):
            outputs = jax.device_get([self.score(self.params, view) for view in views])
            regions = []
            for row, index in enumerate(group):
                own = [Regions(*(field[row] for field in output)) for output in outputs]
                regions.append(average(own, records[index].size) if config.eval.tta else own[0])
            yield list(dict.fromkeys(group)), regions

    def _needs(self, source: Source, group: Sequence[Record]) -> list[np.ndarray]:
        slots = source.slots(group)
        sizes = [view_sizes(self._config, source, record)[1] for record in group]
        return [source.need(same, slots) for same in zip(*sizes, strict=True)]


def average(views: Sequence[Regions], size: Size) -> Regions:
    """The mean over the views of each proposal's scores and boxes, at the original size."""
    valid = views[0].valid
    scores, boxes = [], []
    for i, view in enumerate(views):
        found = view.boxes[view.valid]
        found = mirror(found, int(view.size[1])) if i % 2 else found
        boxes.append(rescale(found, view.size, size))
        scores.append(view.scores[view.valid])
    mean_scores, mean_boxes = (pad(np.mean(each, axis=0), valid.shape) for each in (scores, boxes))
    return Regions(mean_scores, mean_boxes, valid, np.array(size, np.int32))
