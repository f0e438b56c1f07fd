"""From images to detections."""

import operator
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import PyTree
from ml_collections import ConfigDict

from ovwsod_jax.codet import regions
from ovwsod_jax.codet.examples import View
from ovwsod_jax.codet.network import Network
from ovwsod_jax.codet.source import Source
from ovwsod_jax.data.canvases import stack
from ovwsod_jax.data.order import alike_in_shape
from ovwsod_jax.data.parallel import prefetch
from ovwsod_jax.engine.mesh import place, shard
from ovwsod_jax.nets.weights import CONSTANTS, Params
from ovwsod_jax.ops import nms

# Each canvas costs a compilation, which only many images repay.
_MOST_CANVASES, _IMAGES_PER_CANVAS = 6, 100


def detect(settings: ConfigDict, network: Network, params: Params, view: View) -> nms.Detections:
    """One image's detections of the classes in `params`. `settings` is `config.eval`."""
    net = network.bound(params)
    scene = net.look(view)
    proposals = net.propose(scene, view, settings.candidates, settings.proposals)
    boxes, scores = proposals.boxes, []
    for number, stage in enumerate(net.stages):
        embeddings, deltas = net.describe(scene, boxes, number)
        scores.append(jax.nn.sigmoid(regions.classify(embeddings, params[CONSTANTS]["classes"])))
        boxes, _ = regions.refine(boxes, deltas, stage, view.size)
    score = jnp.mean(jnp.stack(scores), axis=0)
    if share := settings.objectness:
        score = score ** (1 - share) * net.objectness(proposals)[:, None] ** share
    found = nms.detect(
        boxes[:, None],
        score,
        proposals.valid,
        view.size,
        score_threshold=settings.score_threshold,
        nms_threshold=settings.nms_threshold,
        limit=settings.detections,
        merge_above=settings.merge_above,
    )
    logits = net.segment(scene, found.boxes) if settings.masks else None
    return found if logits is None else found._replace(masks=jax.nn.sigmoid(logits))


def each_image(
    compiled: Callable[[Params, View], PyTree], params: Params, mesh: Mesh, source: Source
) -> Iterator[tuple[int, PyTree]]:
    """A `per_image` function of each image, by index, one on each device at a time."""
    params, records = place(params, mesh), source.records
    canvases = source.canvases(min(len(records) // _IMAGES_PER_CANVAS, _MOST_CANVASES))
    groups = alike_in_shape(records, mesh.size)

    def load(group: list[int]) -> View:
        places = [source.place(records[i]) for i in group]
        canvas = canvases.fit(source.need(places))
        return shard(stack([source.view(place, canvas) for place in places]), mesh)

    for group, views in zip(groups, prefetch(load, groups), strict=True):
        results = jax.device_get(compiled(params, views))
        for row, index in enumerate(dict.fromkeys(group)):
            yield index, jax.tree.map(operator.itemgetter(row), results)
