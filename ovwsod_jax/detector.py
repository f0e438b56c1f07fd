"""The Python interface to a trained model."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from jaxtyping import Float
from PIL import Image

from ovwsod_jax.data import limits
from ovwsod_jax.data.images import in_memory, read_size
from ovwsod_jax.data.records import Found, Record, distinct_names
from ovwsod_jax.errors import UserError
from ovwsod_jax.files import as_path, file_digest
from ovwsod_jax.serving.results import Result
from ovwsod_jax.serving.runtime import OnnxModel

if TYPE_CHECKING:
    from ovwsod_jax.trained import Trained

Picture = str | os.PathLike | Image.Image | np.ndarray
# Names, names between commas, or a text vector for each name.
Vocabulary = Sequence[str] | str | Mapping[str, np.ndarray]


class Detector:
    """Finds objects in images. Make one with `Detector.load`."""

    def __init__(self, model: OnnxModel | JaxModel) -> None:
        self._model = model

    @classmethod
    def load(
        cls,
        source: str | os.PathLike,
        overrides: Mapping[str, Any] | None = None,
        platform: str | None = None,
    ) -> Detector:
        """From a work directory, a bundle's folder or hub name, or an .onnx file.

        `overrides` changes fields of the config, as in {"eval.detections": 10}.
        """
        name = os.fspath(source)
        if name.lower().endswith(".onnx") and not as_path(name).is_dir():
            if overrides:
                raise UserError("an ONNX file's settings were fixed by its export")
            return cls(OnnxModel(as_path(name).expanduser(), platform))
        from ovwsod_jax import trained

        texts = {field: str(value) for field, value in (overrides or {}).items()}
        return cls(JaxModel(trained.load(source, texts), platform))

    @property
    def classes(self) -> Sequence[str]:
        """What it detects when it is given no vocabulary."""
        return self._model.classes

    def embed(self, names: Sequence[str] | str) -> dict[str, Float[np.ndarray, " D"]]:
        """CoDet's text vector for each name, which an open-vocabulary ONNX file takes."""
        names = names_in(names)
        return dict(zip(names, self._model.embed(names), strict=True))

    @overload
    def __call__(self, images: Picture, vocabulary: Vocabulary | None = None) -> Result: ...  # type: ignore[overload-overlap]

    @overload
    def __call__(
        self, images: Iterable[Picture], vocabulary: Vocabulary | None = None
    ) -> list[Result]: ...

    def __call__(self, images: Any, vocabulary: Vocabulary | None = None) -> Any:
        """A result for one image, or a list of them for several. Arrays are uint8 RGB."""
        is_one = isinstance(images, Picture) and getattr(images, "ndim", 0) != 4
        records = [_record(image, i) for i, image in enumerate([images] if is_one else images)]
        results = self.detect(records, vocabulary)
        return results[0] if is_one else results

    def detect(
        self, records: Sequence[Record], vocabulary: Vocabulary | None = None
    ) -> list[Result]:
        classes, table = self.classes, None
        if vocabulary is not None:
            vectors = vocabulary if isinstance(vocabulary, Mapping) else self.embed(vocabulary)
            rows = [np.asarray(vector, np.float32) for vector in vectors.values()]
            if len({row.shape for row in rows}) != 1 or rows[0].ndim != 1:
                raise UserError("a vocabulary needs a vector of one length for each name")
            classes, table = tuple(vectors), np.stack(rows)
        found = self._model(records, table) if records else ()
        return [
            Result(boxes, scores, labels.astype(np.int64), masks, classes, record)
            for record, (boxes, scores, labels, masks) in zip(records, found, strict=True)
        ]


class JaxModel:
    def __init__(self, model: Trained, platform: str | None = None) -> None:
        from ovwsod_jax.engine import mesh, method

        self.classes: Sequence[str] = tuple(model.run.classes)
        self._mesh = mesh.start(model.run.config, platform)
        self._method = method.create(model.run.config, self.classes)
        self._params = mesh.place(model.params, self._mesh)

    def embed(self, names: Sequence[str]) -> Float[np.ndarray, "K D"]:
        return self._method.embed(self._params, names)

    def __call__(self, records: Sequence[Record], table: np.ndarray | None) -> Iterator[Found]:
        params = self._params if table is None else self._method.with_classes(self._params, table)
        found = dict(self._method.predict(params, self._mesh, records, None))
        return (found[i] for i in range(len(records)))


def names_in(vocabulary: Sequence[str] | str) -> list[str]:
    names = distinct_names(vocabulary.split(",") if isinstance(vocabulary, str) else vocabulary)
    if not names:
        raise UserError('--vocabulary needs names between commas, as in "cat, teddy bear"')
    limits.check(len(names), "classes", "the vocabulary")
    return names


def _record(image: Picture, number: int) -> Record:
    if isinstance(image, str | os.PathLike):
        path = as_path(os.fspath(image)).expanduser()
        return Record.of(path.stem, path)
    if not isinstance(image, Image.Image | np.ndarray):
        raise UserError(
            f"image {number} is a {type(image).__name__}, not a path, a PIL image or an array"
        )
    file = in_memory(image, name := f"image {number}")
    return Record(name, name, read_size(file), file_digest(file), packed=file)
