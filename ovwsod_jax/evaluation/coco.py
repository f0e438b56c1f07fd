"""COCO's box metrics, by pycocotools."""

import contextlib
import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from ovwsod_jax.data.records import Found, Objects
from ovwsod_jax.ops.host_boxes import area

_SUMMARY = ["AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl"]


def score(
    found: Sequence[Found], truth: Sequence[Objects], classes: Sequence[str]
) -> dict[str, float]:
    """The twelve standard scores and each class's AP50, in percent, where there are objects."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def indexed(rows: list[dict[str, Any]]) -> COCO:
        coco = COCO()
        coco.dataset = {
            "images": [{"id": i} for i in range(len(truth))],
            "categories": [{"id": i} for i in range(len(classes))],
            # From 1, since pycocotools takes a match with id 0 for no match.
            "annotations": [row | {"id": i} for i, row in enumerate(rows, 1)],
        }
        coco.createIndex()
        return coco

    labels = {name: label for label, name in enumerate(classes)}
    objects, detections = [], []
    for image, (boxes, names, crowd, areas) in enumerate(truth):
        own = [labels.get(name, -1) for name in names]
        objects += _rows(image, boxes, own, area(boxes) if areas is None else areas, iscrowd=crowd)
    for image, (boxes, scores, guesses) in enumerate(found):
        detections += _rows(image, boxes, guesses, area(boxes), score=scores)
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(indexed(objects), indexed(detections), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    # Its axes are IoU, recall, class, area and the most detections. What has no object is -1.
    by_class = evaluation.eval["precision"][0, :, :, 0, -1].mean(axis=0)
    keys = [*_SUMMARY, *(f"AP50/{name}" for name in classes)]
    values = np.append(evaluation.stats, by_class)
    return {key: 100 * float(value) for key, value in zip(keys, values, strict=True) if value >= 0}


def _rows(
    image: int, boxes: np.ndarray, labels: Any, areas: np.ndarray, **more: np.ndarray
) -> list[dict[str, Any]]:
    sized = np.concatenate([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], axis=1)
    columns = {"bbox": sized, "category_id": np.array(labels), "area": areas} | more
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True), image_id=image) for row in rows]
