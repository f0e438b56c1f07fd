"""Each class's best detections and worst errors, with boxes to judge by or with tags alone."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ovwsod_jax.data.figures import Figure
from ovwsod_jax.data.records import Dataset, Found, Record
from ovwsod_jax.evaluation import scoring, voc
from ovwsod_jax.ops.host_boxes import area

SHOWN = 4
_IOU, _NEAR = 0.5, 0.1


class Cases(NamedTuple):
    """`curve` is recall and precision."""

    best: Sequence[Figure] = ()
    errors: Sequence[Figure] = ()
    curve: tuple[np.ndarray, np.ndarray] | None = None


def by_boxes(dataset: Dataset, found: Sequence[Found], classes: Sequence[str]) -> dict[str, Cases]:
    truth = scoring.objects_of(dataset, dataset.records)
    matched = voc.match(found, truth, classes, rounded=False)
    return {name: _judged(matches, dataset.records) for name, matches in matched}


def by_tags(
    records: Sequence[Record], found: Sequence[Found], classes: Sequence[str]
) -> dict[str, Cases]:
    """An error is a detection in an image without the tag, if any image has that tag."""
    tops: dict[str, list[tuple[float, Record, np.ndarray]]] = {}
    for record, (boxes, scores, labels, _) in zip(records, found, strict=True):
        for label, i in zip(*np.unique(labels, return_index=True), strict=True):
            tops.setdefault(classes[label], []).append((scores[i], record, boxes[i : i + 1]))
    tags, cases = {tag for record in records for tag in record.tags}, {}
    for name, rows in tops.items():
        best, errors = [], []
        for score, record, box in sorted(rows, key=lambda row: -row[0]):
            if name in tags and name not in record.tags:
                errors.append(Figure(record, f"{score:.2f}, but not tagged so", {"wrong": box}))
            else:
                best.append(Figure(record, f"{score:.2f}", {"found": box}))
        cases[name] = Cases(best[:SHOWN], errors[:SHOWN])
    return cases


def _judged(matches: voc.Matches, records: Sequence[Record]) -> Cases:
    true, ignored = matches.judged(_IOU)

    def detection(i: int) -> Figure:
        image, overlap = matches.images[i], matches.best[i]
        fault = (
            "a second box" if overlap > _IOU else "ill placed" if overlap > _NEAR else "not there"
        )
        boxes = {"truth": matches.objects[matches.owners == image]}
        boxes["found" if true[i] else "wrong"] = matches.boxes[i : i + 1]
        return Figure(
            records[image], f"{matches.scores[i]:.2f}" + f", {fault}" * (not true[i]), boxes
        )

    missed = np.setdiff1d(np.flatnonzero(~matches.difficult), matches.nearest[true])
    largest = sorted(missed, key=lambda j: -area(matches.objects[j]))[:SHOWN]
    misses = [
        Figure(records[matches.owners[j]], "missed", {"truth": matches.objects[j : j + 1]})
        for j in largest
    ]
    false = np.flatnonzero(~true & ~ignored)[: SHOWN - bool(misses)].tolist()
    best = list(map(detection, np.flatnonzero(true)[:SHOWN].tolist()))
    return Cases(best, [*map(detection, false), *misses][:SHOWN], matches.curve(_IOU))
