"""The scores of eval.json. COCO, LVIS and VOC files each get their own metrics."""

import logging
import statistics
from collections.abc import Mapping, Sequence

import numpy as np

from ovwsod_jax.data.records import Dataset, Found, Objects, Record
from ovwsod_jax.evaluation import coco, voc
from ovwsod_jax.ops.host_boxes import area

HEADLINES: tuple[str, ...] = ("mAP", "AP", "AP50", "AP50_base", "AP50_novel", "APr", "CorLoc")
HEADLINES += ("mask_AP", "mask_AP50", "mask_APr")
_log = logging.getLogger(__name__)


def objects_of(dataset: Dataset, records: Sequence[Record]) -> list[Objects]:
    """Without empty boxes, which nothing can overlap."""
    assert dataset.read_objects
    each = map(dataset.read_objects, records)
    return [own.take(np.flatnonzero(area(own.boxes) > 0)) for own in each]


def precision(
    dataset: Dataset, found: Sequence[Found], classes: Sequence[str], metric: str, rounded: bool
) -> dict[str, float]:
    if not dataset.read_objects:
        return {}
    truth = objects_of(dataset, dataset.records)
    if dataset.metrics == "coco":
        scores = coco.score(found, truth, classes, dataset.federation)
        return scores | _of_masks(dataset, found, classes)
    return _summary("mAP", metric, voc.score(found, truth, classes, rounded))


def _of_masks(dataset: Dataset, found: Sequence[Found], classes: Sequence[str]) -> dict[str, float]:
    if found[0].masks is None or not dataset.load_masks:
        return {}
    truth = objects_of(dataset.with_masks(), dataset.records)
    sizes = [record.size for record in dataset.records]
    if lacking := sum(not mask for objects in truth for mask in objects.masks or ()):
        _log.warning("masks are not scored: %d objects of %s have none", lacking, dataset.source)
        return {}
    scores = coco.score(found, truth, classes, dataset.federation, sizes)
    return {f"mask_{name}": value for name, value in scores.items()}


def corloc(
    dataset: Dataset, found: Sequence[Found], classes: Sequence[str], rounded: bool
) -> dict[str, float]:
    """`found` belongs to the tagged records."""
    truth = objects_of(dataset, dataset.tagged)
    return _summary("CorLoc", "corloc", voc.score(found, truth, classes, rounded))


def base_and_novel(scores: Mapping[str, float], base_classes: Sequence[str]) -> dict[str, float]:
    """The means of each per-class score over the classes that had boxes, and over the others."""
    base = {name.casefold() for name in base_classes}
    groups: dict[str, list[float]] = {}
    for key, value in scores.items():
        metric, _, name = key.partition("/")
        if name:
            kind = "base" if name.casefold() in base else "novel"
            groups.setdefault(f"{metric.replace('mAP', 'AP50')}_{kind}", []).append(value)
    return {key: statistics.fmean(values) for key, values in groups.items()}


def _summary(name: str, field: str, by_class: dict[str, voc.ClassScores]) -> dict[str, float]:
    values = {label: getattr(scores, field) for label, scores in by_class.items()}
    return voc.summarise(name, values) if values else {}
