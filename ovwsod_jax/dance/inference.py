"""From images and proposals to detections, with or without test-time augmentation (TTA)."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, PyTree
from ml_collections import ConfigDict

from ovwsod_jax.dance import examples
from ovwsod_jax.dance.batches import Source, stack
from ovwsod_jax.dance.examples import View
from ovwsod_jax.dance.heads import predictions
from ovwsod_jax.dance.model import Network
from ovwsod_jax.dance.prepare import Prepared
from ovwsod_jax.data.canvases import pad
from ovwsod_jax.data.images import Size, resize
from ovwsod_jax.data.parallel import prefetch
from ovwsod_jax.data.records import Found, Record
from ovwsod_jax.engine.mesh import REPLICATED, SHARDED, replicate, shard
from ovwsod_jax.nets.weights import Params
from ovwsod_jax.ops.nms import Detections, detect


class Regions(NamedTuple):
    """Every proposal's scores and boxes before NMS, in an image of `size`."""

    scores: Float[np.ndarray, "R C+1"]
    boxes: Float[np.ndarray, "R #C 4"]
    valid: np.ndarray
    size: np.ndarray


class Predictor:
    """Runs one image on each device at a time."""

    def __init__(self, config: ConfigDict, network: Network, params: Params, mesh: Mesh) -> None:
        self._config, self._mesh, self._params = config, mesh, replicate(params, mesh)
        settings = config.eval
        self._tta = tuple(settings.tta_short_sides) if settings.tta else ()
        threshold = settings.tta_score_threshold if self._tta else settings.score_threshold

        def score(params: Params, view: View) -> tuple[Array, Array]:
            return predictions(network.apply({"params": params}, view), view.boxes, view.valid)

        def select(_: None, regions: PyTree) -> Detections:
            return detect(
                regions.boxes,
                regions.scores[:, :-1],
                regions.valid,
                regions.size,
                score_threshold=threshold,
                nms_threshold=settings.nms_threshold,
                limit=settings.detections,
            )

        self._score, self._select = _per_image(score, mesh), _per_image(select, mesh)

    def __call__(self, prepared: Prepared) -> Iterator[tuple[int, Found]]:
        for group, regions in self.regions(prepared):
            found = jax.device_get(self._select(None, shard(stack(regions), self._mesh)))
            for row, index in enumerate(group):
                detections = jax.tree.map(lambda x, row=row: x[row], found)
                yield index, _in_original(detections, regions[row].size, prepared.records[index])

    def regions(self, prepared: Prepared) -> Iterator[tuple[list[int], list[Regions]]]:
        """Groups of record indices, and a `Regions` per device. A short group is filled up."""
        if self._tta:
            prepared = prepared._replace(features=None)
        records, devices = prepared.records, self._mesh.size
        source = Source(self._config, prepared)
        order = sorted(range(len(records)), key=lambda i: np.divide(*records[i].size))
        groups = [order[start : start + devices] for start in range(0, len(order), devices)]
        filled = [
            [records[i] for i in group + group[-1:] * (devices - len(group))] for group in groups
        ]
        needs = [self._needs(source, prepared, group) for group in filled]
        canvases = source.canvases([need for each in needs for need in each], min_saving=0.02)

        def load(i: int) -> list[View]:
            shapes = [canvases.fit(need) for need in needs[i]]
            views = [self._views(source, prepared, record, shapes) for record in filled[i]]
            return [stack(same) for same in zip(*views, strict=True)]

        for group, members, views in zip(
            groups, filled, prefetch(load, range(len(groups))), strict=True
        ):
            outputs = jax.device_get(
                [self._score(self._params, shard(v, self._mesh)) for v in views]
            )
            yield group, [self._merge(views, outputs, *each) for each in enumerate(members)]

    def _sizes(self, source: Source, record: Record) -> tuple[Size, list[Size]]:
        """The size at which the image is loaded, and that of each view. Odd views are mirrored."""
        base = source.scaled(record.size, self._config.eval.short_side)
        return base, [source.scaled(base, side) for side in self._tta for _ in range(2)] or [base]

    def _needs(self, source: Source, prepared: Prepared, group: list[Record]) -> list[np.ndarray]:
        most = max(len(prepared.proposals(record).boxes) for record in group)
        slots = min(most, self._config.proposals.limit)
        sizes = [self._sizes(source, record)[1] for record in group]
        return [source.need(same, slots) for same in zip(*sizes, strict=True)]

    def _views(
        self, source: Source, prepared: Prepared, record: Record, shapes: list[tuple[int, ...]]
    ) -> list[View]:
        base, sizes = self._sizes(source, record)
        image = source.read(record, base)
        proposals = examples.scale_proposals(
            prepared.proposals(record), record.size, base, False, self._config.proposals.limit
        )
        # Like the authors, resample the loaded image and its truncated boxes, not the originals.
        resized = functools.cache(lambda size: image if size == base else resize(image, size))
        views = []
        for i, (size, (height, width, slots)) in enumerate(zip(sizes, shapes, strict=True)):
            pixels, boxes = resized(size), _rescale(proposals.boxes, base, size)
            if i % 2:
                pixels, boxes = pixels[:, ::-1], examples.mirror(boxes, size[1])
            views.append(examples.make_view(pixels, size, size, boxes, (height, width), slots))
        return views

    def _merge(self, views: list[View], outputs: PyTree, row: int, record: Record) -> Regions:
        """Without TTA, the one view as it is. With it, the views' mean at the original size."""
        valid = np.asarray(views[0].valid[row])
        if not self._tta:
            return Regions(
                outputs[0][0][row], outputs[0][1][row], valid, np.asarray(views[0].size[row])
            )
        count, scores, boxes = valid.sum(), [], []
        for i, (view, (view_scores, view_boxes)) in enumerate(zip(views, outputs, strict=True)):
            size, found = view.size[row].tolist(), view_boxes[row, :count]
            scores.append(view_scores[row, :count])
            boxes.append(
                _rescale(examples.mirror(found, size[1]) if i % 2 else found, size, record.size)
            )
        means = (pad(np.mean(each, axis=0), valid.shape) for each in (scores, boxes))
        return Regions(next(means), next(means), valid, np.array(record.size, np.int32))


def _per_image(function: Callable[[PyTree, PyTree], PyTree], mesh: Mesh) -> jax.stages.Wrapped:
    """Compiles (shared, one image) -> result for a batch that is spread over the mesh."""
    mapped = jax.vmap(function, in_axes=(None, 0))
    return jax.jit(
        jax.shard_map(mapped, mesh=mesh, in_specs=(REPLICATED, SHARDED), out_specs=SHARDED)
    )


def _rescale(boxes: np.ndarray, size: PyTree, new_size: Size) -> Float[np.ndarray, "*N 4"]:
    return boxes.astype(np.float32) * np.tile(np.divide(new_size, size)[::-1], 2).astype(np.float32)


def _in_original(detections: PyTree, size: np.ndarray, record: Record) -> Found:
    boxes = _rescale(detections.boxes, size, record.size).clip(0, np.float32(record.size[::-1] * 2))
    kept = detections.valid & (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    return Found(boxes[kept], detections.scores[kept], detections.labels[kept])
