"""DANCE as the object that the loop takes."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray
from ml_collections import ConfigDict
from tqdm import tqdm

from ovwsod_jax import trained
from ovwsod_jax.dance import explaining, model, prepare
from ovwsod_jax.dance.batches import Batch, TrainingBatches, vote_weights
from ovwsod_jax.dance.examples import View, make_supervision, make_view
from ovwsod_jax.dance.heads import Logits
from ovwsod_jax.dance.inference import Predictor, score, select
from ovwsod_jax.dance.losses import Ratio, image_losses
from ovwsod_jax.dance.settings import check
from ovwsod_jax.dance.teachers import Voting, pseudo_boxes
from ovwsod_jax.data.figures import Explanation
from ovwsod_jax.data.images import scaled_size
from ovwsod_jax.data.proposals import Proposals
from ovwsod_jax.data.records import Dataset, Found, Record
from ovwsod_jax.data.sources import read_dataset
from ovwsod_jax.engine import start
from ovwsod_jax.engine.mesh import compute_dtype
from ovwsod_jax.engine.method import Method, Servable, Stage, Term, Training
from ovwsod_jax.engine.step import in_parts
from ovwsod_jax.errors import UserError
from ovwsod_jax.files import as_path
from ovwsod_jax.nets import backbones
from ovwsod_jax.nets.weights import Params, is_at_hand
from ovwsod_jax.ops.nms import Detections

_CLOSED = "a DANCE model detects only its own classes; a vocabulary needs CoDet"
_log = logging.getLogger(__name__)


class Dance:
    def __init__(self, config: ConfigDict, classes: Sequence[str]) -> None:
        check(config)
        self._config, self._classes = config, tuple(classes)
        self._prepared: dict[str, prepare.Prepared] = {}
        self._predictor: tuple[Params, Predictor] | None = None

    def prepare(self, dataset: Dataset, split: str) -> None:
        if split == "train":
            self._prepared[split] = prepare.for_training(self._config, dataset, self._classes)
        else:
            self._prepared[split] = prepare.for_evaluation(self._config, dataset)

    def stages(self) -> list[Stage]:
        return [Stage(self._config.train.steps, self._config.train.batch_size)]

    def batches(self) -> TrainingBatches:
        return TrainingBatches(self._config, self._prepared["train"], self._classes)

    def network(self, params: Params) -> model.Network:
        dtype = compute_dtype(self._config.precision)
        return model.build(self._config.model, len(self._classes), params, dtype)

    def init(self, key: PRNGKeyArray) -> Params:
        if source := self._config.train.start_workdir:
            return self._continued(source, key)
        weights = self._config.model.weights
        pretrained = self._pretrained() if weights else {}
        init = model.initialiser(self.network(pretrained))
        # fc6 and fc7 are pretrained only for a box head of their own shape.
        if start.shapes_of(pretrained.get("box_head")) != start.shapes_of(
            start.shapes(init)["box_head"]
        ):
            pretrained.pop("box_head", None)
        return start.complete(pretrained, init, key, weights)

    def sketch(self) -> tuple[Params, list[Batch]]:
        """For a 3:4 image at the largest scale, with as many proposals as are allowed."""
        config, train = self._config, self._config.train
        network = self.network(self._pretrained() if is_at_hand(config.model.weights) else {})
        backbone, pixel = network.backbone, np.zeros((1, 1, 3), np.uint8)
        size = scaled_size((3, 4), max(train.short_sides), config.data.long_side, backbone.multiple)
        if config.model.cache_features:
            size = size[0] // backbone.stride, size[1] // backbone.stride
            pixel = np.zeros((1, 1, backbone.width), np.float16)
        slots, none = (
            train.sample_proposals or config.proposals.limit,
            Proposals.plain(np.zeros((0, 4)), np.zeros(0)),
        )
        batch = Batch(
            make_view(pixel, size, size, none.boxes, (*size, slots)),
            make_supervision(none, np.zeros(len(self._classes), bool), slots, train.cluster_slots),
        )
        batch = start.shapes_of(batch, train.batch_size)
        weights = start.shapes_of(vote_weights(config, 0, train.batch_size))
        return start.shapes(model.initialiser(network)), [batch._replace(vote_weight=weights)]

    def loss(
        self, params: Params, batch: Batch, key: PRNGKeyArray
    ) -> tuple[dict[str, Term], dict[str, Array]]:
        config, network, votes = self._config, self.network(params), self._config.votes
        loose = np.isin(
            [name.casefold() for name in self._classes], [n.casefold() for n in votes.loose_classes]
        )
        thresholds = jnp.where(loose, votes.loose_threshold, votes.threshold)
        cell = 1 if batch.view.image.dtype == jnp.uint8 else network.backbone.stride
        height, width = (cell * side for side in batch.view.image.shape[1:3])

        def one(image: Batch, logits: Logits) -> tuple[dict[str, Ratio], dict[str, Array]]:
            view, given, weight = image
            seen = logits, view.boxes, view.valid
            voting = (
                None if weight is None else Voting(thresholds, weight, view.size, (height, width))
            )
            pseudo, counters = pseudo_boxes(config.model.teacher, *seen, given, voting)
            return image_losses(*seen, given.tags, pseudo, **config.loss.to_dict()), counters

        def several(part: Batch) -> tuple[dict[str, Ratio], dict[str, Array]]:
            packed = not config.train.sample_proposals
            return jax.vmap(one)(part, network.batch_logits(params, part.view, packed))

        (ratios, counters), given = in_parts(several, batch, config.train.accumulation), batch.given
        counters["clusters_dropped"] = given.dropped
        if config.model.teacher == "clusters":
            counters["clusters"] = (given.members.any(axis=2) & ~given.stand_in).sum(axis=1)
            counters["tags_without_cluster"] = given.stand_in.sum(axis=1)
        return (
            {name: Term(r[0], r[1], config.train.block_size) for name, r in ratios.items()},
            {name: count.astype(jnp.float32) for name, count in counters.items()},
        )

    def embed(self, params: Params, names: Sequence[str]) -> np.ndarray:
        raise UserError(_CLOSED)

    def with_classes(self, params: Params, table: np.ndarray) -> Params:
        raise UserError(_CLOSED)

    def predict(
        self, params: Params, mesh: Mesh, records: Sequence[Record], split: str | None
    ) -> Iterator[tuple[int, Found]]:
        if self._predictor is None or self._predictor[0] is not params:
            self._predictor = params, Predictor(self._config, self.network(params), params, mesh)
        # What is derived from new images is used once, so it stays out of the cache.
        with tempfile.TemporaryDirectory() as scratch:
            if split:
                prepared = self._prepared[split]._replace(records=records)
            else:
                boxes = prepare.searched(self._config, records, [Path(scratch)])
                prepared = prepare.Prepared(records, boxes)
            found = self._predictor[1](prepared, coarse=not split)
            yield from tqdm(
                found, "detecting", len(records), unit=" images", mininterval=1, delay=1
            )

    def servable(self, params: Params, open_vocabulary: bool) -> Servable:
        if open_vocabulary:
            raise UserError(_CLOSED)
        config, network = self._config, self.network(params)

        def detect(image: Array, size: Array, boxes: Array) -> Detections:
            view = View(image, size, size, boxes, (boxes[:, 2:] > boxes[:, :2]).all(axis=1))
            return select(config.eval, score(network, params, view, config.eval.rescored))

        sides, multiple = (config.eval.short_side, config.data.long_side), network.backbone.multiple
        proposals = config.proposals.search.to_dict(), config.proposals.limit
        # The pools of the convolutional backbones need some pixels to leave a map at all.
        least = 1 if multiple > 1 else 2 * network.backbone.stride
        return Servable(detect, sides, multiple, multiple, least, 0, *proposals)

    def explain(self, params: Params, mesh: Mesh, images: int, detect: bool) -> Explanation:
        inputs = self.network(params), params, mesh, self._prepared["train"], self._classes
        return explaining.explain(self._config, *inputs, images, detect)

    def inspect(
        self, params: Params, mesh: Mesh, dataset: Dataset, workdir: Path
    ) -> dict[str, float]:
        return {}

    def _continued(self, source: str, key: PRNGKeyArray) -> Params:
        """Another run's parameters. Its heads are made anew unless the classes are the same."""
        run, given = trained.load(source)
        trained.check_alike(
            source, run.config, self._config, "model.backbone model.pixels model.box_head"
        )
        init = model.initialiser(self.network(given))
        wanted = start.shapes(init)["heads"] if tuple(run.classes) == self._classes else {}
        given["heads"] = {name: part for name, part in given["heads"].items() if name in wanted}
        return start.complete(given, init, key, source)

    def _pretrained(self) -> Params:
        settings = self._config.model
        return backbones.load(settings.backbone, settings.weights, settings.pixels)


def read(config: ConfigDict) -> Training:
    dataset = read_dataset(config.data.train, as_path(config.data.cache))
    if not dataset.tagged:
        raise UserError(f"no image of {config.data.train} has a tag")
    counts = len(dataset.tagged), len(dataset.records) - len(dataset.tagged), len(dataset.classes)
    _log.info("training set: %d images with tags, %d without; %d classes", *counts)
    return Training({"train": dataset}, dataset.classes, dataset.digest)


def create(config: ConfigDict, classes: Sequence[str]) -> Method:
    return Dance(config, classes)
