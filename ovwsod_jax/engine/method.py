"""What a method hands the loop, and how a config finds its method."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, PRNGKeyArray, PyTree
from ml_collections import ConfigDict

from ovwsod_jax import settings
from ovwsod_jax.data.figures import Explanation
from ovwsod_jax.data.records import Dataset, Found, Record
from ovwsod_jax.nets.weights import Params
from ovwsod_jax.ops.nms import Detections


class Batches(Protocol):
    def __call__(self, step: int, host: int, hosts: int) -> PyTree:
        """The rows of a batch that one host reads: a pure function of these and the seed."""

    def shapes(self, batch: PyTree) -> Sequence[PyTree]:
        """From the shapes of one batch, those of every batch of its stage."""


class Term(NamedTuple):
    """A loss term before normalisation, with one entry per image on this device.

    Consecutive images of the global batch form blocks of `block_size`. The term's value is the
    mean over blocks of sum(total) / sum(weight), wherever a block's images lie.
    """

    total: Float[Array, " B"]
    weight: Float[Array, " B"]
    block_size: int


class Stage(NamedTuple):
    """Consecutive steps with an optimiser state and a schedule of their own.

    Attributes:
      images: How many an update takes, for the log.
      rate_factors: Multiples of the rate, by the start of a parameter's path.
      optimizer: Fields of `config.optimizer` that differ in this stage.
    """

    steps: int
    images: int
    rate_factors: Mapping[str, float] = {}
    optimizer: Mapping[str, float] = {}


class Training(NamedTuple):
    """What `ovwsod_jax.<config.method>.method.read(config)` finds to learn from.

    Attributes:
      splits: The data sets to prepare, "train" among them.
      digest: Changes with anything in them that changes what is learnt.
      base_classes: Those that have boxes, if the method can also detect words that have none.
    """

    splits: dict[str, Dataset]
    classes: Sequence[str]
    digest: str
    base_classes: Sequence[str] | None = None


class Imported(NamedTuple):
    """What `ovwsod_jax.<config.method>.importing.convert(config, tensors, names)` gives.

    Attributes:
      classes: None for a file of pretrained weights, which is no detector yet.
    """

    params: Params
    classes: Sequence[str] | None
    base_classes: Sequence[str] | None = None


class Servable(NamedTuple):
    """A detector as one function of an image, and how images must reach it.

    Attributes:
      detect: (padded image, its true size, the extra input if there is one) -> `Detections`.
      sides, multiple: The arguments of `scaled_size`.
      unit, least: A padded side is a multiple of `unit`, and at least `least` units.
      canvas: If not 0, the side to which every image is padded.
      search, limit: If the extra input is proposals: how they are made, and the most that are used.
      embeddings: If it is the classes' text vectors: their default.
    """

    detect: Callable[..., Detections]
    sides: tuple[int, int]
    multiple: int
    unit: int
    least: int = 1
    canvas: int = 0
    search: Mapping[str, Any] | None = None
    limit: int = 0
    embeddings: Float[Array, "K D"] | None = None


class Method(Protocol):
    """Made by `ovwsod_jax.<config.method>.method.create(config, classes)`."""

    def prepare(self, dataset: Dataset, split: str) -> None:
        """Makes the derived data that a split of the `Training`, or "eval", still lacks."""

    def stages(self) -> Sequence[Stage]:
        """Their steps add up to `train.steps`."""

    def batches(self) -> Batches:
        """The batches of the prepared training splits. Their structure may change by stage."""

    def init(self, key: PRNGKeyArray) -> Params:
        """All parameters, pretrained ones included. Those under CONSTANTS are never trained."""

    def sketch(self) -> tuple[Params, Sequence[PyTree]]:
        """The shapes of the parameters and of each stage's largest batch, with nothing prepared."""

    def loss(
        self, params: Params, batch: PyTree, key: PRNGKeyArray
    ) -> tuple[dict[str, Term], dict[str, Float[Array, " B"]]]:
        """The loss terms of this device's images, and per-image numbers to log the mean of.

        It runs inside `shard_map` over `mesh.AXIS`. All devices get the same key.
        """

    def embed(self, params: Params, names: Sequence[str]) -> Float[np.ndarray, "K D"]:
        """The text vectors of `names`, if the method detects any words."""

    def with_classes(self, params: Params, table: Float[np.ndarray, "K D"]) -> Params:
        """Parameters that detect these text vectors in place of the classes."""

    def predict(
        self, params: Params, mesh: Mesh, records: Sequence[Record], split: str | None
    ) -> Iterator[tuple[int, Found]]:
        """Detections by index into `records`, in any order.

        The records belong to a prepared `split`, or with None they are new images.
        """

    def servable(self, params: Params, open_vocabulary: bool) -> Servable:
        """What `export` traces. With `open_vocabulary`, the classes' text vectors are an input."""

    def explain(self, params: Params, mesh: Mesh, images: int, detect: bool) -> Explanation:
        """For the report, from about so many `images` of the prepared training splits."""

    def inspect(
        self, params: Params, mesh: Mesh, dataset: Dataset, workdir: Path
    ) -> dict[str, float]:
        """The method's own scores on the prepared "eval" split. It may also write pictures."""


def read(config: ConfigDict) -> Training:
    return settings.module_of(config.method, "method").read(config)


def create(config: ConfigDict, classes: Sequence[str]) -> Method:
    return settings.module_of(config.method, "method").create(config, classes)
