"""Reading pickles of plain data and NumPy arrays without running their code."""

import codecs
import collections
import pickle
from pathlib import Path
from typing import Any

import numpy as np

from ovwsod_jax.errors import UserError

_ALLOWED = {
    ("numpy", "ndarray"): np.ndarray,
    ("numpy", "dtype"): np.dtype,
    ("numpy._core.multiarray", "_reconstruct"): np.zeros(1).__reduce__()[0],
    ("numpy._core.multiarray", "scalar"): np.float32(0).__reduce__()[0],
    ("numpy._core.numeric", "_frombuffer"): np.zeros(1).__reduce_ex__(5)[0],
    ("collections", "OrderedDict"): collections.OrderedDict,
    # How protocol 2 writes bytes.
    ("_codecs", "encode"): lambda text, _: codecs.encode(text, "latin1"),
    ("__builtin__", "bytes"): lambda: b"",
    # An enumeration of integers, in proposal files that detectron2 wrote.
    ("detectron2.structures.boxes", "BoxMode"): int,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        try:
            return _ALLOWED[module.replace("numpy.core", "numpy._core"), name]
        except KeyError:
            raise pickle.UnpicklingError(f"it would run {module}.{name}") from None


def read_pickle(path: Path) -> Any:
    with path.open("rb") as file:
        try:
            return _Unpickler(file, encoding="latin1").load()
        except Exception as error:  # A damaged pickle can raise anything.
            raise UserError(f"{path} is not a pickle of plain data: {error}") from error


def read_columns(path: Path, *required: str) -> dict[str, dict[str, Any]]:
    """One of the authors' files, a dict of lists with an entry per image, as rows by image id."""
    content = read_pickle(path)
    if not isinstance(content, dict):
        raise UserError(f"{path} holds a {type(content).__name__}, not a dict of lists")
    older = {"indexes": "ids", "scores": "objectness_logits"}
    content = {older.get(name, name): value for name, value in content.items()}
    if content.pop("bbox_mode", 0) != 0:
        raise UserError(f"{path}: bbox_mode must be 0, absolute (x1, y1, x2, y2)")
    columns = {name: v for name, v in content.items() if isinstance(v, list | tuple | np.ndarray)}
    for name in ("ids", *required):
        if name not in columns or len(columns[name]) != len(columns["ids"]):
            raise UserError(f"{path} needs a list named {name}, with one entry per image")
    ids = columns.pop("ids")
    columns = {name: column for name, column in columns.items() if len(column) == len(ids)}
    return {str(id): {name: v[i] for name, v in columns.items()} for i, id in enumerate(ids)}


def row_of(rows: dict[str, Any], id: str, path: Path) -> Any:
    if id not in rows:
        raise UserError(f"{path} has no entry for the image {id}")
    return rows[id]
