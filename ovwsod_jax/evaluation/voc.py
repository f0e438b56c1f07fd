"""PASCAL VOC's AP and CorLoc, and the result files of its server."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from ovwsod_jax.data.records import Found, Objects
from ovwsod_jax.files import as_file_name, copy_below
from ovwsod_jax.ops.host_boxes import iou

THRESHOLDS = np.arange(50, 100, 5) / 100
_ONE_BASED = np.array([1, 1, 0, 0], np.float32)


class ClassScores(NamedTuple):
    """Percent at each of THRESHOLDS."""

    voc07: Float[np.ndarray, " T"]
    voc12: Float[np.ndarray, " T"]
    corloc: Float[np.ndarray, " T"]


class Matches(NamedTuple):
    """One class's detections by falling score, and its objects by rising image.

    Attributes:
      images, owners: The image of each detection, and of each object.
      best, nearest: A detection's highest IoU with an object, and that object.
    """

    images: Int[np.ndarray, " D"]
    boxes: Float[np.ndarray, "D 4"]
    scores: Float[np.ndarray, " D"]
    owners: Int[np.ndarray, " G"]
    objects: Float[np.ndarray, "G 4"]
    difficult: Bool[np.ndarray, " G"]
    best: Float[np.ndarray, " D"]
    nearest: Int[np.ndarray, " D"]

    def judged(self, threshold: float) -> tuple[Bool[np.ndarray, " D"], Bool[np.ndarray, " D"]]:
        """Which detections are the first on an object, and which count neither way."""
        hit = self.best > threshold
        ignored = hit & self.difficult[self.nearest]
        claims, true = np.flatnonzero(hit & ~ignored), np.zeros(len(hit), bool)
        true[claims[np.unique(self.nearest[claims], return_index=True)[1]]] = True
        return true, ignored

    def curve(self, threshold: float) -> tuple[np.ndarray, np.ndarray]:
        """The recall and the precision after each detection that counts."""
        true, ignored = self.judged(threshold)
        found = true[~ignored].cumsum()
        return found / (~self.difficult).sum(), found / np.arange(1, len(found) + 1)


def score(
    found: Sequence[Found], truth: Sequence[Objects], classes: Sequence[str], rounded: bool = True
) -> dict[str, ClassScores]:
    return {name: _score_class(own) for name, own in match(found, truth, classes, rounded)}


def match(
    found: Sequence[Found], truth: Sequence[Objects], classes: Sequence[str], rounded: bool
) -> Iterator[tuple[str, Matches]]:
    """Those of each class that has an object to find.

    With `rounded`, detections are first rounded as in the result files, like the authors'.
    """
    images = np.repeat(np.arange(len(found)), [len(each.scores) for each in found])
    boxes, scores, labels = map(np.concatenate, zip(*(each[:3] for each in found), strict=True))
    if rounded:
        written = [text.split() for text in _result_texts(boxes, scores)]
        values = np.array(written, np.float64).reshape(-1, 5)
        scores, boxes = values[:, 0], values[:, 1:] - _ONE_BASED
    order = np.argsort(-scores, kind="stable")

    owners = np.repeat(np.arange(len(truth)), [len(each.names) for each in truth])
    names = np.array([name for each in truth for name in each.names], str)
    objects = np.concatenate([each.boxes for each in truth])
    difficult = np.concatenate([each.difficult for each in truth])
    ranked = labels[order]
    for label, name in enumerate(classes):
        ours, theirs = order[ranked == label], names == name
        if (~difficult[theirs]).any():
            seen, real = (images[ours], boxes[ours]), (owners[theirs], objects[theirs])
            yield (
                name,
                Matches(*seen, scores[ours], *real, difficult[theirs], *_nearest(*seen, *real)),
            )


def _nearest(
    images: np.ndarray, boxes: np.ndarray, owners: np.ndarray, objects: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    first, end = np.searchsorted(owners, images), np.searchsorted(owners, images, "right")
    best, nearest = np.zeros(len(boxes)), np.zeros(len(boxes), int)
    for offset in range((end - first).max(initial=0)):
        rows = np.flatnonzero(first + offset < end)
        overlaps = iou(boxes[rows].astype(np.float64), objects[first[rows] + offset])
        better = overlaps > best[rows]
        best[rows[better]], nearest[rows[better]] = overlaps[better], first[rows[better]] + offset
    return best, nearest


def _score_class(matches: Matches) -> ClassScores:
    to_locate = np.unique(matches.owners[~matches.difficult])
    seen, tops = np.unique(matches.images, return_index=True)
    tops = tops[np.isin(seen, to_locate)]
    results = []
    for threshold in THRESHOLDS:
        recall, precision = matches.curve(threshold)
        envelope = np.append(np.maximum.accumulate(precision[::-1])[::-1], 0)
        # The levels are float64 products, as in the devkit: 3 * 0.1 lies just above 3 / 10.
        voc07 = envelope[np.searchsorted(recall, np.arange(11) * 0.1)].mean()
        voc12 = np.diff(recall, prepend=0) @ envelope[:-1]
        results.append((voc07, voc12, np.sum(matches.best[tops] > threshold) / len(to_locate)))
    return ClassScores(*100 * np.transpose(results))


def summarise(name: str, by_class: dict[str, np.ndarray]) -> dict[str, float]:
    """Class means at IoU 0.5, at 0.75 and over 0.5 to 0.95; then each class at 0.5."""
    mean = np.mean(list(by_class.values()), axis=0)
    means = {name: mean[0], f"{name}75": mean[5], f"{name}50_95": mean.mean()}
    each = {f"{name}/{label}": values[0] for label, values in by_class.items()}
    return {key: float(value) for key, value in (means | each).items()}


def write_results(
    workdir: Path,
    year: str,
    split: str,
    ids: Sequence[str],
    found: Sequence[Found],
    classes: Sequence[str],
) -> None:
    """Writes results/<year>/Main/comp3_det_<split>_<class>.txt, and results.tar.gz to upload."""
    lines: list[list[str]] = [[] for _ in classes]
    for id, (boxes, scores, labels, _) in zip(ids, found, strict=True):
        for label, text in zip(labels, _result_texts(boxes, scores), strict=True):
            lines[label].append(f"{id} {text}\n")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "results", year, "Main")
        folder.mkdir(parents=True)
        for name, own in zip(classes, lines, strict=True):
            file = f"comp3_det_{split}_{as_file_name(name)}.txt"
            (folder / file).write_text("".join(own), encoding="utf-8")
        shutil.make_archive(f"{scratch}/results", "gztar", scratch, "results")
        copy_below(Path(scratch), workdir)


def _result_texts(boxes: Float[np.ndarray, "D 4"], scores: Float[np.ndarray, " D"]) -> list[str]:
    rows = zip(scores.tolist(), (boxes + _ONE_BASED).tolist(), strict=True)
    return [f"{s:.3f} {x1:.1f} {y1:.1f} {x2:.1f} {y2:.1f}" for s, (x1, y1, x2, y2) in rows]
