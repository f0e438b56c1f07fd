"""Ready-made proposals: MCG and selective-search .mat files, and the DANCE authors' .pkl files."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ovwsod_jax.data import limits
from ovwsod_jax.data.proposals import Proposals
from ovwsod_jax.data.records import Dataset, Record
from ovwsod_jax.errors import UserError
from ovwsod_jax.files import digest, file_digest
from ovwsod_jax.pickles import read_columns, row_of

Reader = Callable[[Record], Proposals]


def source_digest(path: Path, dataset: Dataset) -> str:
    """Changes whenever `open_proposals` could give another answer."""
    files = [_own_file(path, record) for record in dataset.records] if path.is_dir() else [path]
    return digest([[file_digest(file) for file in files], [r.id for r in dataset.records]])


def open_proposals(path: Path, dataset: Dataset) -> Reader:
    """Reads a folder of one .mat per image, one .mat for the whole list, or a .pkl."""
    if len({record.id for record in dataset.records}) < len(dataset.records):
        raise UserError(f"{path} knows images by name, but some of {dataset.source} share a name")
    if path.is_dir():
        read = _open_folder(path)
    elif path.suffix.lower() == ".mat":
        read = _open_cells(path, dataset)
    elif path.suffix.lower() == ".pkl":
        read = _open_pickle(path)
    else:
        raise UserError(f"{path} is not a .mat or .pkl file, or a folder of .mat files")

    def checked(record: Record) -> Proposals:
        try:
            proposals = read(record).clipped(record.size)
        except (ValueError, IndexError, KeyError, TypeError) as error:
            raise UserError(f"{path}: the entry for {record.id} is malformed: {error}") from error
        limits.check(len(proposals.boxes), "proposals", f"{path}: {record.id}")
        if not len(proposals.boxes):
            raise UserError(f"{path} has no box inside the image {record.id}")
        return proposals

    return checked


def _own_file(folder: Path, record: Record) -> Path:
    for name in (f"{record.id}.mat", f"{record.id}_boxes.mat"):
        if (folder / name).is_file():
            return folder / name
    raise UserError(f"{folder} has no {record.id}.mat")


def _open_folder(folder: Path) -> Reader:
    def read(record: Record) -> Proposals:
        path = _own_file(folder, record)
        content = _read_mat(path)
        if path.stem == record.id:
            return _proposals(_from_matlab(content["boxes"]), content.get("scores"))
        # Fast R-CNN's <name>_boxes.mat: 0-based, inclusive (x1, y1, x2, y2).
        return _proposals(content["boxes"].astype(np.int64) + (0, 0, 1, 1))

    return read


def _open_cells(path: Path, dataset: Dataset) -> Reader:
    content = _read_mat(path)
    cells = content["boxes"].ravel()
    if cells.dtype != object:
        raise UserError(f"{path} holds one image's boxes; give the folder of such files")
    if "images" in content:
        ids = [str(np.ravel(name)[0]).strip() for name in content["images"].ravel()]
    else:
        ids = [record.id for record in dataset.records]
    if len(cells) != len(ids):
        raise UserError(f"{path} has boxes for {len(cells)} images, not {len(ids)}")
    rows = dict(zip(ids, cells, strict=True))
    return lambda record: _proposals(_from_matlab(row_of(rows, record.id, path)))


def _open_pickle(path: Path) -> Reader:
    rows = read_columns(path, "boxes", "objectness_logits")

    def read(record: Record) -> Proposals:
        row = row_of(rows, record.id, path)
        proposals = _proposals(np.asarray(row["boxes"]), row["objectness_logits"])
        clusters = row.get("clusters", [])
        members = np.zeros((len(clusters), len(proposals.boxes)), bool)
        for mask, cluster in zip(members, clusters, strict=True):
            mask[np.asarray(cluster["proposal_ids"], int)] = True
        classes = np.array([cluster["category_id"] for cluster in clusters], np.int32)
        return proposals._replace(cluster_classes=classes, cluster_members=members)

    return read


def _read_mat(path: Path) -> dict[str, Any]:
    import scipy.io

    try:
        content = scipy.io.loadmat(io.BytesIO(path.read_bytes()))
    except Exception as error:  # SciPy has no one type for a damaged or too new file.
        raise UserError(f"{path} is not a MATLAB file of version 7 or older: {error}") from error
    if "boxes" not in content:
        raise UserError(f"{path} has no variable named boxes")
    return content


def _from_matlab(boxes: np.ndarray) -> np.ndarray:
    """From 1-based, inclusive (y1, x1, y2, x2)."""
    return boxes.astype(np.int64)[:, [1, 0, 3, 2]] - (1, 1, 0, 0)


def _proposals(boxes: np.ndarray, scores: Any = None) -> Proposals:
    scores = np.ones(len(boxes)) if scores is None else np.ravel(scores)
    if boxes.shape != (len(scores), 4):
        raise ValueError(f"boxes of shape {boxes.shape} with {len(scores)} scores")
    return Proposals.plain(boxes, scores)
