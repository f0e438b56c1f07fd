"""CoDet as the object that the loop takes."""

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray, PyTree
from ml_collections import ConfigDict
from tqdm import tqdm

from ovwsod_jax.codet import cover, inference, model, objective, sketch, start
from ovwsod_jax.codet.batches import BoxedBatches, CaptionedBatches, TrainingBatches
from ovwsod_jax.codet.examples import Batch, View
from ovwsod_jax.codet.network import Network
from ovwsod_jax.codet.settings import box_steps, check, uses_captions
from ovwsod_jax.codet.source import Source, scale_of
from ovwsod_jax.codet.training_sets import read
from ovwsod_jax.codet.vocabulary import Vocabulary, same_width
from ovwsod_jax.data.cache import Store, roots
from ovwsod_jax.data.embeddings import unit_rows
from ovwsod_jax.data.features import FeatureStore
from ovwsod_jax.data.figures import Explanation, take_turns
from ovwsod_jax.data.records import Dataset, Found, Record
from ovwsod_jax.engine.mesh import compute_dtype, per_image
from ovwsod_jax.engine.method import Method, Servable, Stage, Term
from ovwsod_jax.nets.weights import CONSTANTS, Params
from ovwsod_jax.ops.nms import Detections

__all__ = ["create", "read"]


class Codet:
    """Its CONSTANTS are "classes" and "concepts", two tables of unit text vectors, and "boxed"."""

    def __init__(self, config: ConfigDict, classes: Sequence[str]) -> None:
        check(config)
        self._config, self._classes, self._vocabulary = config, tuple(classes), Vocabulary(config)
        self._datasets: dict[str, Dataset] = {}
        self._features: dict[str, Store] = {}
        self._constants: Params = {}
        self._compiled: dict[Mesh, Callable] = {}

    def prepare(self, dataset: Dataset, split: str) -> None:
        config, vocabulary, constants = self._config, self._vocabulary, self._constants
        self._datasets[split] = dataset
        if split == "train":
            file, listed = config.text.classes_file, dataset.categories
            constants["classes"] = vocabulary.from_file(self._classes, file, listed)
            constants["boxed"] = np.isin(self._classes, dataset.classes).astype(np.float32)
        elif split == "captions":
            file, listed = config.text.concepts_file, dataset.categories
            constants["concepts"] = vocabulary.from_file(dataset.classes, file, listed)
            same_width(constants["classes"], constants["concepts"])
            if config.loss.image_text:
                store = vocabulary.embeddings.embed([record.captions for record in dataset.records])
                same_width(constants["classes"], store[dataset.records[0].captions]["rows"])
        if config.model.cache_features:
            short_side, long_side, _ = scale_of(config, split)
            self._features[split] = FeatureStore(
                roots(config.data),
                backbone=config.model.backbone,
                weights=config.model.weights,
                pixels="imagenet",
                short_side=short_side,
                long_side=long_side,
                dtype=compute_dtype(config.precision),
            ).extract(dataset.records)

    def stages(self) -> list[Stage]:
        config, first = self._config, box_steps(self._config)
        train, slower = config.train, config.train.box_stage_warmup
        factors = {}
        if train.backbone_rate_factor != 1:
            factors = dict.fromkeys(("backbone/", "pyramid/"), train.backbone_rate_factor)
        warmup = {
            "warmup": min(config.optimizer.warmup * slower, 1.0),
            "warmup_factor": config.optimizer.warmup_factor / slower,
        }
        return [
            # Even weight decay must leave the discovery MLP alone until its stage begins.
            Stage(
                first,
                train.batch_size * train.box_stage_factor,
                {"discovery": 0.0} | factors,
                warmup,
            ),
            Stage(
                train.steps - first,
                train.batch_size * (1 + train.caption_ratio),
                {"discovery": config.discovery.rate_factor} | factors,
            ),
        ]

    def batches(self) -> TrainingBatches:
        config, with_boxes, captioned = self._config, self._datasets["train"], None
        sources = [self._source(with_boxes.records, use) for use in ("box", "train")]
        boxed = BoxedBatches(config, with_boxes, sources, self._classes)
        if dataset := self._datasets.get("captions"):
            embeddings = self._vocabulary.embeddings if config.loss.image_text else None
            source = self._source(dataset.records, "captions")
            captioned = CaptionedBatches(config, source, dataset.classes, embeddings)
        return TrainingBatches(config, boxed, captioned)

    def network(self, params: Params) -> Network:
        return model.build(self._config, params, compute_dtype(self._config.precision))

    def init(self, key: PRNGKeyArray) -> Params:
        return start.parameters(self._config, self._constants, key)

    def sketch(self) -> tuple[Params, list[PyTree]]:
        params = sketch.parameters(self._config, len(self._classes), self._config.check.concepts)
        return params, sketch.batches(self._config, params)

    def loss(
        self, params: Params, batch: Batch, key: PRNGKeyArray
    ) -> tuple[dict[str, Term], dict[str, Array]]:
        return objective.losses(self._config, self.network(params), params, batch)

    def embed(self, params: Params, names: Sequence[str]) -> np.ndarray:
        known = np.asarray(params[CONSTANTS]["classes"])
        return self._vocabulary.table(names, self._classes, known)

    def with_classes(self, params: Params, table: np.ndarray) -> Params:
        same_width(table, params[CONSTANTS]["classes"])
        return params | {CONSTANTS: params[CONSTANTS] | {"classes": unit_rows(table)}}

    def predict(
        self, params: Params, mesh: Mesh, records: Sequence[Record], split: str | None
    ) -> Iterator[tuple[int, Found]]:
        if mesh not in self._compiled:
            detect = functools.partial(inference.detect, self._config.eval, self.network(params))
            self._compiled[mesh] = per_image(detect, mesh)
        source = self._source(records, "eval" if split == "eval" else "new")
        results = inference.each_image(self._compiled[mesh], params, mesh, source)
        for i, found in tqdm(
            results, "detecting", len(records), unit=" images", mininterval=1, delay=1
        ):
            yield i, Found.of(found, np.array(source.size(records[i])), records[i])

    def servable(self, params: Params, open_vocabulary: bool) -> Servable:
        config, network, source = self._config, self.network(params), self._source((), "new")
        table, multiple = params[CONSTANTS]["classes"], network.backbone.multiple

        def detect(image: Array, size: Array, table: Array = table) -> Detections:
            own = params | {CONSTANTS: params[CONSTANTS] | {"classes": table}}
            view = View(image, size, source.extent(size))
            return inference.detect(config.eval, network, own, view)

        # Attention in windows cannot be traced for sides that are not known yet.
        fixed = config.model.backbone in ("swin", "eva02")
        return Servable(
            detect,
            scale_of(config, "new")[:2],
            multiple,
            max(multiple, source.rounding),
            canvas=int(source.extent(np.array([config.data.long_side]))[0]) if fixed else 0,
            embeddings=table if open_vocabulary else None,
        )

    def explain(self, params: Params, mesh: Mesh, images: int, detect: bool) -> Explanation:
        boxed, captions = self._datasets["train"], self._datasets.get("captions")
        records = take_turns(boxed.records, boxed.classes, images if detect else 0)
        found = self.predict(params, mesh, records, "train") if records else ()
        figures = {}
        if captions and images:
            names = cover.commonest(captions, self._classes, images // 4 + 1)
            rows = params[CONSTANTS]["concepts"][list(map(captions.classes.index, names))]
            source = self._source(take_turns(captions.records, names, images), "captions")
            inputs = self.network(params), self.with_classes(params, rows), mesh, source, names
            figures = {
                name: list(map(cover.figure, own))
                for name, own in cover.picks(self._config, *inputs)
            }
        return Explanation(cover.LEGEND, figures, [], [(records[i], each) for i, each in found])

    def inspect(
        self, params: Params, mesh: Mesh, dataset: Dataset, workdir: Path
    ) -> dict[str, float]:
        """The cover rate. `params` must have the vocabulary of `dataset`."""
        config, rates = self._config, {}
        records = dataset.tagged[: config.eval.cover_images]
        if not (uses_captions(config) and records and dataset.read_objects):
            return {}
        inputs = self.network(params), params, mesh, self._source(records, "eval")
        for name, picks in cover.picks(config, *inputs, dataset.vocabulary):
            rates[f"cover_rate/{name}"] = cover.rate(name, picks, dataset.read_objects)
            if config.eval.pictures:
                cover.write_picture(workdir / "discovered", name, picks)
        return {"cover_rate": float(np.mean(list(rates.values())))} | rates

    def _source(self, records: Sequence[Record], use: str) -> Source:
        features = self._features.get("train" if use == "box" else use)
        return Source(self._config, records, use, features)


def create(config: ConfigDict, classes: Sequence[str]) -> Method:
    return Codet(config, classes)
