"""The scores of eval.json. COCO files get COCO's metrics, and VOC lists get VOC's."""

import statistics
from collections.abc import Mapping, Sequence

from ovwsod_jax.data.records import Dataset, Found
from ovwsod_jax.evaluation import coco, voc


def precision(
    dataset: Dataset, found: Sequence[Found], classes: Sequence[str], metric: str, rounded: bool
) -> dict[str, float]:
    if not dataset.read_objects:
        return {}
    truth = [dataset.read_objects(record) for record in dataset.records]
    if dataset.source.suffix.lower() == ".json":
        return coco.score(found, truth, classes)
    return _summary("mAP", metric, voc.score(found, truth, classes, rounded))


def corloc(
    dataset: Dataset, found: Sequence[Found], classes: Sequence[str], rounded: bool
) -> dict[str, float]:
    """`found` belongs to the tagged records."""
    assert dataset.read_objects
    truth = [dataset.read_objects(record) for record in dataset.tagged]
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
