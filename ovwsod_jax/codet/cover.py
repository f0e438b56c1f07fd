"""How well discovery works: the cover rate on images with boxes, and pictures of its picks."""

import collections
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float
from ml_collections import ConfigDict
from PIL import Image, ImageOps

from ovwsod_jax.codet.examples import View, usable
from ovwsod_jax.codet.inference import each_image
from ovwsod_jax.codet.network import Network
from ovwsod_jax.codet.rpn import Proposals
from ovwsod_jax.codet.source import Source
from ovwsod_jax.data.figures import Figure
from ovwsod_jax.data.images import read_image
from ovwsod_jax.data.records import Dataset, Found, Objects, Record
from ovwsod_jax.engine.mesh import per_image
from ovwsod_jax.files import as_file_name, replacing
from ovwsod_jax.nets.weights import CONSTANTS, Params
from ovwsod_jax.ops.host_boxes import iou, rescale
from ovwsod_jax.serving.drawing import draw

LEGEND = (
    "Blue is the region that discovery picks for the word, in images whose captions have it. "
    "Its share is how much of the lesson that region gets."
)
_SHOWN, _TILE = 6, (256, 192)


class Pick(NamedTuple):
    """The region of an image with the largest share in its prototype, in original pixels."""

    record: Record
    box: Float[np.ndarray, " 4"]
    share: float


def picks(
    config: ConfigDict,
    network: Network,
    params: Params,
    mesh: Mesh,
    source: Source,
    classes: Sequence[str],
) -> Iterator[tuple[str, list[Pick]]]:
    """For each class, the pick in each image that is tagged with it.

    An image's supports are the next ones with that tag, and the class's name guides them. A cascade
    is judged by its last stage.
    """

    def look(params: Params, view: View) -> tuple[Array, Proposals]:
        sizes = config.train.candidates, config.discovery.regions
        proposals, embeddings, _ = network.bound(params).candidates(view, *sizes)[-1]
        return embeddings, proposals

    seen, records = dict(each_image(per_image(look, mesh), params, mesh, source)), source.records
    own = {name: part for name, part in params.items() if name.startswith("discovery")}
    own = jax.device_put(own | {CONSTANTS: {}})
    discover = jax.jit(lambda params, *inputs: network.bound(params).discoverer(-1)(*inputs))
    for name, text in zip(classes, params[CONSTANTS]["classes"], strict=True):
        rows, found = [i for i, record in enumerate(records) if name in record.tags], []
        for place, i in enumerate(rows):
            others = [rows[(place + k) % len(rows)] for k in range(1, config.discovery.group_size)]
            shares = np.asarray(
                discover(own, *seen[i], np.stack([seen[j][0] for j in others]), text)
            )
            box = rescale(
                seen[i][1].boxes[shares.argmax()], source.size(records[i]), records[i].size
            )
            found.append(Pick(records[i], box, float(shares.max())))
        if found:
            yield name, found


def rate(name: str, found: Sequence[Pick], read_objects: Callable[[Record], Objects]) -> float:
    """The percentage of picks whose IoU with an object of the class is above a half."""
    hits = 0
    for record, box, _ in found:
        boxes, names, *_ = usable(read_objects(record), record.size)
        hits += bool((iou(box, boxes[np.array(names, str) == name]) > 0.5).any())
    return 100 * hits / len(found)


def commonest(captions: Dataset, classes: Sequence[str], count: int) -> list[str]:
    """The concepts to show: those among the `classes` first, and then by their images."""
    images = collections.Counter(tag for record in captions.records for tag in record.tags)
    return sorted(images, key=lambda name: (name not in classes, -images[name], name))[:count]


def figure(pick: Pick) -> Figure:
    return Figure(pick.record, f"share {pick.share:.2f}", {"found": pick.box[None]})


def write_picture(folder: Path, name: str, found: Sequence[Pick]) -> None:
    """The first few picks side by side, each labelled with its share."""
    shown = found[:_SHOWN]
    strip = Image.new("RGB", (_TILE[0] * len(shown), _TILE[1]), "white")
    for i, (record, box, share) in enumerate(shown):
        small = ImageOps.contain(Image.fromarray(read_image(record.image)), _TILE)
        box = rescale(box, record.size, small.size[::-1])
        pick = Found(box[None], np.array([share]), np.zeros(1, int))
        strip.paste(draw(np.asarray(small), pick, [name], 0), (i * _TILE[0], 0))
    with replacing(folder / f"{as_file_name(name)}.jpg") as temporary:
        strip.save(temporary, "JPEG", quality=90)
