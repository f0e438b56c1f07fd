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

from ovwsod_jax.dance import model, prepare
from ovwsod_jax.dance.batches import Batch, TrainingBatches
from ovwsod_jax.dance.examples import make_view
from ovwsod_jax.dance.inference import Predictor
from ovwsod_jax.dance.losses import Ratio, image_losses
from ovwsod_jax.dance.settings import check
from ovwsod_jax.data.records import Dataset, Found, Record
from ovwsod_jax.data.sources import read_dataset
from ovwsod_jax.engine.mesh import compute_dtype
from ovwsod_jax.engine.method import Method, Stage, Term, Training
from ovwsod_jax.errors import UserError
from ovwsod_jax.nets import backbones
from ovwsod_jax.nets.weights import Params

_log = logging.getLogger(__name__)


class Dance:
    def __init__(self, config: ConfigDict, classes: Sequence[str]) -> None:
        check(config)
        self._config, self._classes = config, tuple(classes)
        self._prepared: dict[str, prepare.Prepared] = {}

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
        settings = self._config.model
        pretrained = backbones.load(settings.backbone, settings.weights) if settings.weights else {}
        network = self.network(pretrained)
        side = 4 * network.backbone.stride
        size = (side, side)
        view = make_view(np.zeros((*size, 3), np.uint8), size, size, np.zeros((1, 4)), (*size, 1))

        def shapes(tree: Params | None) -> Params:
            return jax.tree.map(lambda x: x.shape, tree)

        # fc6 and fc7 are pretrained only for a box head of their own shape.
        wanted = jax.eval_shape(network.init, key, view)["params"]
        if shapes(pretrained.get("box_head")) != shapes(wanted["box_head"]):
            pretrained.pop("box_head", None)
        drawn = [name for name in wanted if name not in pretrained]

        @jax.jit
        def draw(key: PRNGKeyArray) -> Params:
            params = network.init(key, view)["params"]
            return {name: params[name] for name in drawn}

        return draw(key) | pretrained

    def loss(
        self, params: Params, batch: Batch, key: PRNGKeyArray
    ) -> tuple[dict[str, Term], dict[str, Array]]:
        network = self.network(params)
        options = self._config.loss.to_dict()

        def one(image: Batch) -> dict[str, Ratio]:
            logits = network.logits(params, image.view)
            return image_losses(logits, image.view.boxes, image.view.valid, image.given, **options)

        ratios, given = jax.vmap(one)(batch), batch.given
        counters = {
            "clusters": (given.members.any(axis=2) & ~given.stand_in).sum(axis=1),
            "clusters_dropped": given.dropped,
            "tags_without_cluster": given.stand_in.sum(axis=1),
        }
        return (
            {name: Term(*ratio, self._config.train.block_size) for name, ratio in ratios.items()},
            {name: count.astype(jnp.float32) for name, count in counters.items()},
        )

    def with_vocabulary(self, params: Params, names: Sequence[str]) -> Params:
        raise UserError("a DANCE model detects only its own classes; a vocabulary needs CoDet")

    def predict(
        self, params: Params, mesh: Mesh, records: Sequence[Record], split: str | None
    ) -> Iterator[tuple[int, Found]]:
        predictor = Predictor(self._config, self.network(params), params, mesh)
        # What is derived from new images is used once, so it stays out of the cache.
        with tempfile.TemporaryDirectory() as scratch:
            if split:
                prepared = self._prepared[split]._replace(records=records)
            else:
                boxes = prepare.searched(self._config, records, Path(scratch))
                prepared = prepare.Prepared(records, boxes)
            found = predictor(prepared)
            yield from tqdm(found, "detecting", len(records), unit=" images", mininterval=1)

    def inspect(
        self, params: Params, mesh: Mesh, dataset: Dataset, workdir: Path
    ) -> dict[str, float]:
        return {}


def read(config: ConfigDict) -> Training:
    dataset = read_dataset(config.data.train, Path(config.data.cache))
    if not dataset.tagged:
        raise UserError(f"no image of {config.data.train} has a tag")
    counts = len(dataset.tagged), len(dataset.records) - len(dataset.tagged), len(dataset.classes)
    _log.info("training set: %d images with tags, %d without; %d classes", *counts)
    return Training({"train": dataset}, dataset.classes, dataset.digest)


def create(config: ConfigDict, classes: Sequence[str]) -> Method:
    return Dance(config, classes)
