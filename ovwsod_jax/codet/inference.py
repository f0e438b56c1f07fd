"""From images to detections."""

import operator
from collections.abc import Callable, Iterator

import jax
from jax.sharding import Mesh
from jaxtyping import PyTree
from ml_collections import ConfigDict

from ovwsod_jax.codet import regions
from ovwsod_jax.codet.examples import Source, View
from ovwsod_jax.codet.model import Network
from ovwsod_jax.codet.rpn import propose
from ovwsod_jax.data.canvases import stack
from ovwsod_jax.data.order import alike_in_shape
from ovwsod_jax.data.parallel import prefetch
from ovwsod_jax.engine.mesh import per_image, replicate, shard
from ovwsod_jax.nets.weights import CONSTANTS, Params
from ovwsod_jax.ops import nms
from ovwsod_jax.ops.boxes import decode

# Each canvas costs a compilation, which only many images repay.
_MOST_CANVASES, _IMAGES_PER_CANVAS = 6, 100


def detect(settings: ConfigDict, network: Network, params: Params, view: View) -> nms.Detections:
    """One image's detections of the classes in `params`. `settings` is `config.eval`."""
    net = network.bound(params)
    scene = net.look(view)
    proposals = propose(scene.anchors, view.size, settings.candidates, settings.proposals)
    embeddings, deltas = net.describe(scene, proposals.boxes)
    scores = jax.nn.sigmoid(regions.classify(embeddings, params[CONSTANTS]["classes"]))
    if share := settings.objectness:
        scores = scores ** (1 - share) * jax.nn.sigmoid(proposals.logits)[:, None] ** share
    return nms.detect(
        decode(proposals.boxes, deltas, regions.CODING)[:, None],
        scores,
        proposals.valid,
        view.size,
        score_threshold=settings.score_threshold,
        nms_threshold=settings.nms_threshold,
        limit=settings.detections,
    )


def each_image(
    function: Callable[[Params, View], PyTree], params: Params, mesh: Mesh, source: Source
) -> Iterator[tuple[int, PyTree]]:
    """`function` of each of the source's images, by index, one on each device at a time."""
    compiled, params = per_image(function, mesh), replicate(params, mesh)
    records = source.records
    canvases = source.canvases(min(len(records) // _IMAGES_PER_CANVAS, _MOST_CANVASES))
    groups = alike_in_shape(records, mesh.size)

    def load(group: list[int]) -> View:
        canvas = canvases.fit(source.need(records[i] for i in group))
        return shard(stack([source.view(records[i], canvas) for i in group]), mesh)

    for group, views in zip(groups, prefetch(load, groups), strict=True):
        results = jax.device_get(compiled(params, views))
        for row, index in enumerate(dict.fromkeys(group)):
            yield index, jax.tree.map(operator.itemgetter(row), results)
