"""From names to the tables of unit text vectors that the classifier reads."""

import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from ml_collections import ConfigDict

from ovwsod_jax.data.cache import roots
from ovwsod_jax.data.embeddings import EmbeddingStore, read_table
from ovwsod_jax.errors import UserError
from ovwsod_jax.files import as_path

Table = Float[np.ndarray, "N D"]


class Vocabulary:
    """The text tower is not touched, or even downloaded, until a name or a caption needs it."""

    def __init__(self, config: ConfigDict) -> None:
        self._settings, self._cache = config.text, roots(config.data)

    @functools.cached_property
    def embeddings(self) -> EmbeddingStore:
        return EmbeddingStore(self._cache, self._settings.weights)

    def table(
        self, names: Sequence[str], known: Sequence[str] = (), rows: Table | None = None
    ) -> Table:
        """A row for each name. Those among the `known` names take theirs from `rows`."""
        vectors = dict(zip(known, () if rows is None else rows, strict=True))
        if new := [name for name in names if name not in vectors]:
            prompts = [self._settings.prompt.replace("{}", name) for name in new]
            vectors |= zip(new, self.embeddings.table(prompts), strict=True)
        same_width(*vectors.values())
        return np.stack([vectors[name] for name in names])

    def from_file(self, names: Sequence[str], file: str, listed: Sequence[str]) -> Table:
        """As `table`, with the rows of the `listed` names from a ready file if there is one."""
        return (
            self.table(names, listed, read_table(as_path(file), listed))
            if file
            else self.table(names)
        )


def same_width(*embeddings: np.ndarray) -> None:
    if len(widths := sorted({each.shape[-1] for each in embeddings})) > 1:
        raise UserError(
            f"text embeddings of the widths {widths} cannot be mixed; text.classes_file and "
            "text.concepts_file must come from the model in text.weights"
        )
