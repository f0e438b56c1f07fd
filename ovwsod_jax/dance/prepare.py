"""DANCE's derived data: proposals, features, heatmaps and clusters, each cached."""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict
from PIL import Image

from ovwsod_jax.dance.heatmaps import Learner, Recipe
from ovwsod_jax.dance.hgps import Hgps, Regions
from ovwsod_jax.dance.probes import Trainer
from ovwsod_jax.dance.splitting import Splitter
from ovwsod_jax.data.cache import Entry, Roots, Store, roots
from ovwsod_jax.data.features import FeatureStore
from ovwsod_jax.data.images import scaled_size
from ovwsod_jax.data.parallel import prefetch
from ovwsod_jax.data.proposal_files import open_proposals, source_digest
from ovwsod_jax.data.proposals import Proposals, propose
from ovwsod_jax.data.records import Dataset, Record
from ovwsod_jax.engine.mesh import compute_dtype
from ovwsod_jax.errors import UserError
from ovwsod_jax.files import as_path, digest, file_digest
from ovwsod_jax.pickles import read_columns, row_of

_LONGEST_HEATMAP = 1536
_log = logging.getLogger(__name__)

# The key of some heatmaps, what opens them (making them if they are missing), and their store.
_Source = tuple[str, Callable[[], Callable[[Record], Regions]], Store | None]


class Prepared(NamedTuple):
    """The derived data of some records. Without `features`, the model reads pixels."""

    records: Sequence[Record]
    boxes: Store
    features: Store | None = None
    clustered: bool = True
    heatmaps: Store | None = None

    def proposals(self, record: Record) -> Proposals:
        stored = Proposals(**self.boxes[record])
        return stored if self.clustered else Proposals.plain(stored.boxes, stored.objectness)


def for_training(config: ConfigDict, dataset: Dataset, classes: Sequence[str]) -> Prepared:
    records = dataset.tagged
    boxes = _proposals(config, dataset, records, config.proposals.train_file)
    if config.model.teacher != "clusters":
        return Prepared(records, boxes, _model_features(config, records), clustered=False)
    given = config.proposals.train_file and any(len(boxes[r]["cluster_classes"]) for r in records)
    heatmaps = None
    if given:
        _log.info("clusters: using those in %s", config.proposals.train_file)
        for record in records:
            labels = boxes[record]["cluster_classes"]
            _check_classes(labels, record, classes, config.proposals.train_file)
    else:
        boxes, heatmaps = _clusters(config, dataset, classes, boxes)
    return Prepared(records, boxes, _model_features(config, records), heatmaps=heatmaps)


def for_evaluation(config: ConfigDict, dataset: Dataset) -> Prepared:
    boxes = _proposals(config, dataset, dataset.records, config.proposals.eval_file)
    features = None if config.eval.tta else _model_features(config, dataset.records)
    return Prepared(dataset.records, boxes, features)


def searched(config: ConfigDict, records: Sequence[Record], cache: Roots) -> Store:
    import cv2

    search = config.proposals.search.to_dict()
    store = Store[Record](cache, "proposals", {"version": 1, "opencv": cv2.__version__} | search)
    return store.fill(
        records, functools.partial(prefetch, lambda r: propose(r, **search)._asdict())
    )


def _proposals(config: ConfigDict, dataset: Dataset, records: Sequence[Record], file: str) -> Store:
    cache = roots(config.data)
    if not file:
        return searched(config, records, cache)

    def convert(missing: list[Record]) -> Iterator[Entry]:
        read = open_proposals(as_path(file), dataset)
        return prefetch(lambda record: read(record)._asdict(), missing)

    settings = {"version": 1, "source": source_digest(as_path(file), dataset)}
    return Store[Record](cache, "proposals", settings, lambda r: (r.id, r.digest)).fill(
        records, convert
    )


def _model_features(config: ConfigDict, records: Sequence[Record]) -> Store | None:
    if not config.model.cache_features:
        return None
    return FeatureStore(
        roots(config.data),
        backbone=config.model.backbone,
        weights=config.model.weights,
        pixels=config.model.pixels,
        short_side=config.train.short_sides[0],
        long_side=config.data.long_side,
        dtype=compute_dtype(config.precision),
    ).extract(records)


def _clusters(
    config: ConfigDict, dataset: Dataset, classes: Sequence[str], boxes: Store
) -> tuple[Store, Store | None]:
    """With the heatmaps, if those are learnt here."""
    source = _given_heatmaps if config.heatmaps.file else _learnt_heatmaps
    hgps = Hgps(**config.hgps.to_dict())
    heatmaps_digest, open_regions, learnt = source(config, dataset, classes, hgps)

    def cluster(missing: list[Record]) -> Iterator[Entry]:
        regions = open_regions()
        return prefetch(
            lambda r: hgps.cluster(Proposals(**boxes[r]), regions(r), r.size)._asdict(), missing
        )

    inputs = {"proposals": boxes.digest, "heatmaps": heatmaps_digest, "classes": list(classes)}
    settings = {"version": 1} | inputs | config.hgps.to_dict()
    store = Store[Record](
        roots(config.data), "clusters", settings, lambda r: (r.id, r.digest, r.tags)
    )
    return store.fill(dataset.tagged, cluster), learnt


def _learnt_heatmaps(
    config: ConfigDict, dataset: Dataset, classes: Sequence[str], hgps: Hgps
) -> _Source:
    everywhere = sorted(set(classes).intersection(*(record.tags for record in dataset.records)))
    if everywhere:
        problem = f"every image of {dataset.source} is tagged {', '.join(everywhere)}"
        if len(everywhere) == len(classes):
            raise UserError(f"{problem}; add images with other tags, or none, to compare them with")
        _log.warning("%s, so nothing shows where that is; add images without it", problem)
    cache, recipe, splits = (
        roots(config.data),
        config.heatmaps.recipe.to_dict(),
        config.heatmaps.splits,
    )
    features = FeatureStore(
        cache,
        backbone="dinov2",
        weights=config.heatmaps.weights,
        pixels="imagenet",
        short_side=config.heatmaps.short_side,
        long_side=config.heatmaps.long_side,
        dtype=compute_dtype(config.precision),
    )
    inputs = {"features": features.digest, "dataset": dataset.digest, "classes": list(classes)}
    store = Store[Record](
        cache, "heatmaps", {"version": 2} | inputs | recipe, lambda r: (r.digest, r.tags)
    )

    @functools.cache
    def trainer() -> Trainer:
        features.extract(dataset.records)
        return Trainer(features, dataset.records, classes, recipe["steps"])

    def unsplit(record: Record) -> Regions:
        entry = store[record]
        maps = (Image.fromarray(heat.astype(np.float32)) for heat in entry["maps"])
        side = min(max(record.size), _LONGEST_HEATMAP)
        size = record.size if side == max(record.size) else scaled_size(record.size, side, side)
        resized = (np.asarray(heat.resize(size[::-1], Image.Resampling.BILINEAR)) for heat in maps)
        return hgps.regions(zip(entry["classes"].tolist(), resized, strict=True), record.size)

    def open_regions() -> Callable[[Record], Regions]:
        store.fill(
            dataset.tagged, lambda missing: Learner(Recipe(**recipe), trainer()).heatmaps(missing)
        )
        return Splitter(trainer(), store, hgps, splits) if splits else unsplit

    return digest([store.digest, splits]), open_regions, store


def _given_heatmaps(
    config: ConfigDict, dataset: Dataset, classes: Sequence[str], hgps: Hgps
) -> _Source:
    """The authors' <set>_cams_d2.pkl."""
    path = as_path(config.heatmaps.file)

    def read(rows: dict[str, dict], record: Record) -> Regions:
        maps = row_of(rows, record.id, path)["cams"]
        if not isinstance(maps, dict) or any(np.shape(m) != record.size for m in maps.values()):
            raise UserError(f"{path}: {record.id} needs a dict of maps of size {record.size}")
        _check_classes(np.array(list(maps), int), record, classes, path)
        return hgps.regions([(int(k), np.asarray(heat)) for k, heat in maps.items()], record.size)

    return file_digest(path), lambda: functools.partial(read, read_columns(path, "cams")), None


def _check_classes(
    labels: np.ndarray, record: Record, classes: Sequence[str], path: Path | str
) -> None:
    """The authors' files number the classes, so a data set with other classes would shift them."""
    tagged = [classes.index(tag) for tag in record.tags]
    for label in np.setdiff1d(labels, tagged):
        raise UserError(
            f"{path} gives {record.id} class {label}, but its tags are classes {tagged}; "
            f"classes count from 0 in the order of the data set's {len(classes)} names"
        )
