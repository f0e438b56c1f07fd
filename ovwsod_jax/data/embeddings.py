"""Text embeddings, computed once and streamed from the cache."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float

from ovwsod_jax.data.cache import Entry, Roots, Store
from ovwsod_jax.errors import UserError
from ovwsod_jax.files import fetched, file_digest
from ovwsod_jax.nets.text import TextEncoder
from ovwsod_jax.nets.weights import locate

Texts = tuple[str, ...]

_BATCH = 128


class EmbeddingStore(Store[Texts]):
    """Entries are {"rows": float16 [texts, D]}: an image's captions, or one name's prompt."""

    unit = "entries"

    def __init__(self, roots: Roots, weights: str) -> None:
        self._weights = weights
        settings = {"version": 1, "weights": file_digest(locate(weights))}
        super().__init__(roots, "embeddings", settings, key=list)

    def embed(self, entries: Sequence[Texts]) -> EmbeddingStore:
        self.fill(entries, self._compute)
        return self

    def table(self, texts: Sequence[str]) -> Float[np.ndarray, "N D"]:
        """A unit row for each text."""
        self.embed([(text,) for text in texts])
        return unit_rows(np.concatenate([self[(text,)]["rows"] for text in texts]))

    @functools.cached_property
    def _encoder(self) -> TextEncoder:
        return TextEncoder(self._weights)

    def _compute(self, entries: list[Texts]) -> Iterator[Entry]:
        texts = [text for entry in entries for text in entry]
        batches = (self._encoder(texts[i : i + _BATCH]) for i in range(0, len(texts), _BATCH))
        rows = itertools.chain.from_iterable(batches)
        for entry in entries:
            yield {"rows": np.array(list(itertools.islice(rows, len(entry))), np.float16)}


def unit_rows(rows: Float[np.ndarray, "*N D"]) -> Float[np.ndarray, "*N D"]:
    rows = rows.astype(np.float32)
    return rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-12)


def read_table(path: Path, names: Sequence[str]) -> Float[np.ndarray, "N D"]:
    """A ready .npy table with a row for each name, as unit rows."""
    try:
        rows = np.load(fetched(path), allow_pickle=False).astype(np.float32)
    except (ValueError, EOFError, AttributeError) as error:
        raise UserError(f"{path} is not a .npy file of numbers") from error
    if rows.ndim != 2 or len(rows) != len(names) or not np.isfinite(rows).all():
        raise UserError(
            f"{path} has the shape {rows.shape}, but needs a finite row for each of "
            f"{len(names)} names, from {names[0]!r} to {names[-1]!r}"
        )
    return unit_rows(rows)
