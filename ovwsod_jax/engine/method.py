"""What a method hands the loop, and how a config finds its method."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from jax.sharding import Mesh
from jaxtyping import Array, Float, PRNGKeyArray, PyTree
from ml_collections import ConfigDict

from ovwsod_jax import settings
from ovwsod_jax.data.records import Dataset, Found, Record
from ovwsod_jax.nets.weights import Params

# Batch `step`, or the rows of it that one host of several reads: (step, host, hosts) -> arrays
# whose leading axis is images. It must be a pure function of these and the seed.
Batches = Callable[[int, int, int], PyTree]


class Term(NamedTuple):
    """A loss term before normalisation, with one entry per image on this device.

    Consecutive images of the global batch form blocks of `block_size`. The term's value is the
    mean over blocks of sum(total) / sum(weight), wherever a block's images lie.
    """

    total: Float[Array, " B"]
    weight: Float[Array, " B"]
    block_size: int


class Method(Protocol):
    """Made by `ovwsod_jax.<config.method>.method.create(config, classes)`."""

    def prepare(self, dataset: Dataset, split: str) -> None:
        """Makes the derived data that the split, "train" or "eval", still lacks."""

    def batches(self) -> Batches:
        """The batches of the prepared training split."""

    def init(self, key: PRNGKeyArray) -> Params:
        """All parameters, pretrained ones included."""

    def loss(
        self, params: Params, batch: PyTree, key: PRNGKeyArray
    ) -> tuple[dict[str, Term], dict[str, Float[Array, " B"]]]:
        """The loss terms of this device's images, and per-image numbers to log the mean of.

        It runs inside `shard_map` over `mesh.AXIS`. All devices get the same key.
        """

    def predict(
        self, params: Params, mesh: Mesh, records: Sequence[Record], split: str | None
    ) -> Iterator[tuple[int, Found]]:
        """Detections by index into `records`, in any order.

        The records belong to a prepared `split`, or with None they are new images.
        """


def create(config: ConfigDict, classes: Sequence[str]) -> Method:
    return settings.module_of(config.method, "method").create(config, classes)
