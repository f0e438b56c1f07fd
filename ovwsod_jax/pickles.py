"""Reading pickles and PyTorch files of plain data and arrays without running their code."""

import argparse
import codecs
import collections
import pickle
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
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


class _Tensor(NamedTuple):
    """A tensor of a PyTorch file. It is read when asked for, so an optimiser's state never is."""

    storage: tuple[zipfile.Path, np.dtype]
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        file, kind = self.storage
        steps = [stride * kind.itemsize for stride in self.strides]
        return np.ndarray(self.shape, kind, file.read_bytes(), self.offset * kind.itemsize, steps)


_STORAGES = dict(Double="f8", Float="f4", Half="f2", BFloat16=ml_dtypes.bfloat16, Bool="?")
_STORAGES |= dict(Long="i8", Int="i4", Short="i2", Char="i1", Byte="u1")
_TORCH = {("torch", f"{name}Storage"): np.dtype(kind) for name, kind in _STORAGES.items()} | {
    ("torch._utils", "_rebuild_tensor_v2"): lambda *fields: _Tensor(*fields[:4]),
    ("torch._utils", "_rebuild_parameter"): lambda tensor, *_: tensor,
    ("torch", "Size"): tuple,
    # What training scripts save beside the weights.
    ("argparse", "Namespace"): argparse.Namespace,
    ("collections", "Counter"): collections.Counter,
}


class _Unpickler(pickle.Unpickler):
    allowed: dict[tuple[str, str], Any] = _ALLOWED

    def find_class(self, module: str, name: str) -> Any:
        try:
            return self.allowed[module.replace("numpy.core", "numpy._core"), name]
        except KeyError:
            raise pickle.UnpicklingError(f"it would run {module}.{name}") from None


def read_pickle(path: Path) -> Any:
    with path.open("rb") as file:
        try:
            return _Unpickler(file, encoding="latin1").load()
        except Exception as error:  # A damaged pickle can raise anything.
            raise UserError(f"{path} is not a pickle of plain data: {error}") from error


def read_torch(path: Path) -> Any:
    """What `torch.save` wrote, since PyTorch 1.6. `np.asarray` reads each tensor."""
    if not zipfile.is_zipfile(path):
        raise UserError(f"{path} is cut short, or not a file that PyTorch 1.6 or newer saved")

    class Unpickler(_Unpickler):
        allowed = _ALLOWED | _TORCH

        def persistent_load(self, id: tuple) -> tuple[zipfile.Path, np.dtype]:
            return root / "data" / id[2], id[1]

    try:
        (root,) = zipfile.Path(path).iterdir()
        with (root / "data.pkl").open("rb") as file:
            return Unpickler(file).load()
    except Exception as error:  # A damaged pickle can raise anything.
        raise UserError(f"{path} is not a PyTorch file of plain data: {error}") from error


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
