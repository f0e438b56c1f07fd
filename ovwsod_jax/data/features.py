"""The maps of a frozen backbone at one scale, computed once and streamed from the cache."""

from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, PyTree

from ovwsod_jax.data.cache import Entry, Roots, Store
from ovwsod_jax.data.canvases import pad
from ovwsod_jax.data.images import read_image, resize, scaled_size
from ovwsod_jax.data.parallel import prefetch
from ovwsod_jax.data.records import Record
from ovwsod_jax.files import file_digest
from ovwsod_jax.nets import backbones
from ovwsod_jax.nets.weights import Params, locate
from ovwsod_jax.ops.compiling import jit


class FeatureStore(Store[Record]):
    """Entries are {"map": float16 [h, w, channels]}, without padding."""

    def __init__(
        self,
        roots: Roots,
        *,
        backbone: str,
        weights: str,
        pixels: str,
        short_side: int,
        long_side: int,
        dtype: DTypeLike,
    ) -> None:
        self._backbone, self._weights, self._pixels, self._dtype = backbone, weights, pixels, dtype
        self._sides = short_side, long_side
        settings = {
            "version": 1,
            "backbone": backbone,
            "weights": file_digest(locate(weights)),
            "pixels": pixels,
            "sides": self._sides,
            "dtype": np.dtype(dtype).name,
        }
        super().__init__(roots, "features", settings)

    def extract(self, records: Sequence[Record]) -> FeatureStore:
        self.fill(records, self._compute)
        return self

    def _compute(self, records: list[Record]) -> Iterator[Entry]:
        params = backbones.load(self._backbone, self._weights)["backbone"]
        module = backbones.build(self._backbone, params, pixels=self._pixels, dtype=self._dtype)
        devices = jax.local_devices()
        copies = [jax.device_put(params, device) for device in devices]

        @jit
        def encode(params: Params, image: Array, size: Array) -> PyTree:
            features, grid = module.apply({"params": params}, image, size, size)
            return features.astype(np.float16), grid

        def compute(i: int) -> Entry:
            size = scaled_size(records[i].size, *self._sides, module.multiple)
            # Two canvases serve all images, and an entry does not depend on its neighbours.
            short, long = (-(-side // module.multiple) * module.multiple for side in self._sides)
            canvas = (min(short, long), long) if size[0] <= size[1] else (long, min(short, long))
            image = pad(resize(read_image(records[i].image), size), canvas)
            features, grid = jax.device_get(encode(copies[i % len(copies)], image, np.array(size)))
            return {"map": features[: grid[0], : grid[1]]}

        return prefetch(compute, range(len(records)))
