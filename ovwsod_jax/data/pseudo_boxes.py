"""A tagged data set with a model's own boxes, as a file that a box-supervised run can read."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ovwsod_jax.data import packs, shards
from ovwsod_jax.data.records import Dataset, Found, Objects, Record
from ovwsod_jax.files import in_bucket, write_json
from ovwsod_jax.ops.host_boxes import area, common

NAME = "pseudo_boxes"
# Shares of the best score of the class in the image.
_SURE, _DOUBTFUL, _DOUBTFUL_IF_NESTED = 0.85, 0.3, 0.85
_NESTED = 0.7


def path_of(dataset: Dataset, folder: Path) -> Path:
    """A COCO file can name only local images. Others are packed with their boxes."""
    first = dataset.records[0]
    return folder / (NAME + (shards.SUFFIX if first.packed or in_bucket(first.path) else ".json"))


def choose(found: Found, record: Record, classes: Sequence[str]) -> Objects:
    """A tag says that its best detection is right. Doubtful ones are marked `difficult`.

    A box that lies mostly within or around a sure one is likely a part of it or a group.
    """
    boxes, names, doubtful = [], [], []
    for name in record.tags:
        own, sure = found.labels == classes.index(name), np.zeros((0, 4))
        for box, score in zip(found.boxes[own], found.scores[own], strict=True):
            share = score / found.scores[own][0]
            nested = np.any(common(box, sure) > _NESTED * np.minimum(area(box), area(sure)))
            if share >= (_DOUBTFUL_IF_NESTED if nested else _DOUBTFUL):
                boxes.append(box)
                names.append(name)
                doubtful.append(nested or share < _SURE)
                sure = sure if doubtful[-1] else np.vstack([sure, box])
    corners = np.array(boxes, float).reshape(-1, 4).round(1)
    return Objects(corners, tuple(names), np.array(doubtful, bool))


def write(path: Path, dataset: Dataset, found: Sequence[Found], classes: Sequence[str]) -> None:
    """`found` belongs to the tagged records. The data set's own boxes are not read."""
    chosen = {
        r.file: choose(each, r, classes) for r, each in zip(dataset.tagged, found, strict=True)
    }
    nothing = Objects(np.zeros((0, 4)), (), np.zeros(0, bool))
    boxed = Dataset(path, dataset.records, lambda r: chosen.get(r.file, nothing), tuple(classes))
    if path.suffix == shards.SUFFIX:
        packs.write_pack(boxed, path)
        return
    images: list[dict] = []
    rows: list[dict] = []
    for id, record in enumerate(dataset.records, 1):
        height, width = record.size
        images.append(
            dict(id=id, file_name=str(record.path.absolute()), height=height, width=width)
        )
        for box, name, doubtful in zip(*chosen.get(record.file, nothing)[:3], strict=True):
            sides = np.round(box[2:] - box[:2], 1).tolist()
            row = dict(id=len(rows) + 1, image_id=id, category_id=classes.index(name) + 1)
            row |= dict(bbox=box[:2].tolist() + sides, area=sides[0] * sides[1])
            rows.append(row | dict(iscrowd=int(doubtful)))
    content = {
        "info": {"description": "Model-labelled by ovwsod_jax. Crowds are doubtful regions."},
        "images": images,
        "categories": [{"id": id, "name": name} for id, name in enumerate(classes, 1)],
        "annotations": rows,
    }
    write_json(path, content, indent=None)
