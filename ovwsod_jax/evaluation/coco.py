"""COCO's and LVIS's metrics by hotcoco, for boxes or masks."""

import contextlib
import io
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from pycocotools import mask as coco_masks

from ovwsod_jax.data import masks
from ovwsod_jax.data.images import Size
from ovwsod_jax.data.records import Federation, Found, Objects
from ovwsod_jax.ops.host_boxes import area

_SUMMARY = ["AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl"]

_Rows = list[dict[str, Any]]


def score(
    found: Sequence[Found],
    truth: Sequence[Objects],
    classes: Sequence[str],
    federation: Federation | None = None,
    mask_sizes: Sequence[Size] | None = None,
) -> dict[str, float]:
    """The standard scores and each class's AP50, in percent, where there are objects.

    With a `federation` they are LVIS's. With the images' sizes they are those of the masks.
    """
    # Ids count from 1, since the evaluators take a match with id 0 for no match.
    labels = {name: label for label, name in enumerate(classes, 1)}
    sizes = mask_sizes or [(0, 0)] * len(truth)
    images: _Rows = [{"id": i, "height": h, "width": w} for i, (h, w) in enumerate(sizes, 1)]
    categories: _Rows = [{"id": label, "name": name} for name, label in labels.items()]
    objects, detections = [], []
    for image, (own, seen, size) in enumerate(zip(truth, found, sizes, strict=True), 1):
        own = own.take(np.flatnonzero([name in labels for name in own.names]))
        known = dict(
            iscrowd=own.difficult * 1, area=area(own.boxes) if own.areas is None else own.areas
        )
        guessed = dict(score=seen.scores, area=area(seen.boxes))
        if mask_sizes:
            known["segmentation"] = np.array(
                [masks.to_runs(each, size) for each in own.masks or ()]
            )
            guessed["segmentation"] = np.array(seen.masks)
            guessed["area"] = np.array([coco_masks.area(runs) for runs in seen.masks or ()])
        objects += _rows(image, own.boxes, [labels[name] for name in own.names], known)
        detections += _rows(image, seen.boxes, seen.labels + 1, guessed)
    if federation:
        for row, *lists in zip(images, federation.absent, federation.partial, strict=True):
            absent, partial = ([labels[n] for n in names if n in labels] for names in lists)
            row |= {"neg_category_ids": absent, "not_exhaustive_category_ids": partial}
        categories = [
            c | {"frequency": federation.frequency.get(c["name"], "f")} for c in categories
        ]
    both = [
        dict(images=images, categories=categories, annotations=r) for r in (objects, detections)
    ]
    for id, row in enumerate(objects + detections, 1):
        row["id"] = id
    with contextlib.redirect_stdout(io.StringIO()):
        summary, precision = _evaluate(both, "segm" if mask_sizes else "bbox", bool(federation))
    # Its axes are IoU, recall, class, area and the most detections. What has no object is -1.
    by_class = np.asarray(precision)[0, :, :, 0, -1].mean(axis=0)
    scores = summary | {f"AP50/{name}": ap for name, ap in zip(classes, by_class, strict=True)}
    return {key: 100 * float(value) for key, value in scores.items() if value >= 0}


def _evaluate(both: _Rows, kind: str, lvis: bool) -> tuple[dict[str, float], Any]:
    import hotcoco

    truth, found = map(hotcoco.COCO, both)
    evaluation = hotcoco.COCOeval(truth, found, kind, lvis_style=lvis)
    evaluation.run()
    named = {key.replace("@", ""): value for key, value in evaluation.get_results().items()}
    summary = named if lvis else dict(zip(_SUMMARY, np.asarray(evaluation.stats), strict=True))
    return summary, cast(dict, evaluation.eval)["precision"]


def _rows(image: int, boxes: np.ndarray, labels: Any, more: dict[str, np.ndarray]) -> _Rows:
    sized = np.concatenate([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], axis=1)
    columns = {"bbox": sized, "category_id": np.array(labels)} | more
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True), image_id=image) for row in rows]
