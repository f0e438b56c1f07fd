"""Detections as training labels, in the forms that labelling tools and other trainers read."""

import collections
import itertools
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from pycocotools import mask as coco_masks

from ovwsod_jax.data.records import Record
from ovwsod_jax.errors import UserError
from ovwsod_jax.files import write_json, write_text
from ovwsod_jax.serving.outputs import relative_names
from ovwsod_jax.serving.results import Result


def write_coco(folder: Path, results: Sequence[Result]) -> None:
    """A whole instances file, with the images that have no object too."""
    records = [result.record for result in results]
    images = [
        {"id": id, "file_name": name, "height": record.size[0], "width": record.size[1]}
        for id, name, record in zip(itertools.count(1), relative_names(records), records)
    ]
    rows = [row for id, result in enumerate(results, 1) for row in result.to_coco(id)]
    content: dict[str, Any] = {
        "info": {"description": "Model-labelled by ovwsod_jax"},
        "licenses": [],
        "images": images,
        "categories": [{"id": id, "name": name} for id, name in enumerate(results[0].classes, 1)],
        "annotations": [_annotation(id, row) for id, row in enumerate(rows, 1)],
    }
    write_json(folder / "detections.coco.json", content, indent=None)


def write_yolo(folder: Path, results: Sequence[Result]) -> None:
    """A line is a class's number, then the box's centre and sides as shares of the image's."""
    for name, result in zip(yolo_names([each.record for each in results]), results, strict=True):
        boxes = result.boxes.reshape(-1, 2, 2) / result.record.size[::-1]
        rows = zip(result.labels, boxes.mean(axis=1), boxes[:, 1] - boxes[:, 0], strict=True)
        lines = ("{} {:.6f} {:.6f} {:.6f} {:.6f}\n".format(n, *at, *sides) for n, at, sides in rows)
        write_text(folder / "yolo/labels" / name, "".join(lines))
    write_text(folder / "yolo/classes.txt", "".join(f"{name}\n" for name in results[0].classes))


def yolo_names(records: Sequence[Record]) -> list[str]:
    names = [str(PurePosixPath(name).with_suffix(".txt")) for name in relative_names(records)]
    for name, count in collections.Counter(names).most_common(1):
        if count > 1:
            raise UserError(f"{count} images would share YOLO's label file {name}; rename them")
    return names


def _annotation(id: int, row: dict[str, Any]) -> dict[str, Any]:
    box, mask = [round(value, 2) for value in row["bbox"]], row.get("segmentation")
    area = float(coco_masks.area(mask)) if mask else round(box[2] * box[3], 2)
    return {"id": id, "segmentation": []} | row | {"bbox": box, "area": area, "iscrowd": 0}
