"""A data set packed into ArrayRecord files, which a pod reads far faster than many small ones.

`<name>.array_record` describes it: a header, then its records, a thousand at a time, all as JSON.
The folder beside it that the header names holds the images, unchanged, and apart from them the
objects and the masks, so that learning from tags never opens those.
"""

import functools
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from tqdm import tqdm

from ovwsod_jax.data import masks, shards
from ovwsod_jax.data.parallel import prefetch
from ovwsod_jax.data.records import Dataset, Federation, Objects, Record
from ovwsod_jax.errors import UserError
from ovwsod_jax.files import digest_each

_VERSION = 1
_ROWS, _FEWEST_IMAGES, _MOST_SHARDS = 1000, 2000, 128


class _Packed(NamedTuple):
    shard: str
    position: int

    def open(self, _: str) -> IO[bytes]:
        return io.BytesIO(shards.read(self.shard, self.position))

    def __str__(self) -> str:
        return f"number {self.position} of {self.shard}"


def write_pack(dataset: Dataset, path: Path) -> None:
    """The description is written last, and shards of images that are there already are kept."""
    records, read = dataset.records, dataset.read_objects
    rows = [(r.id, r.path.name, r.size, r.digest, r.tags, r.captions, r.mentions) for r in records]
    tables = {"objects": [_plain(read(record)) for record in records]} if read else {}
    if dataset.load_masks:
        found = dataset.load_masks()
        tables["masks"] = [list(map(masks.to_json, found[record.path])) for record in records]
    # Named by its content, so that packing again never changes what another description names.
    folder = path.with_name(f"{path.stem}-{digest_each([*rows, *tables.values()])[:12]}")
    each = max(_FEWEST_IMAGES, -(-len(records) // _MOST_SHARDS))
    for start in tqdm(range(0, len(records), each), f"packing {path.stem}", unit=" shards"):
        if not (shard := _shard(folder, start // each)).exists():
            with shards.writing(shard) as append:
                for data in prefetch(_bytes_of, records[start : start + each]):
                    append(data)
    for name, table in tables.items():
        _write_json(folder / f"{name}{shards.SUFFIX}", _chunks(table))
    header = {"version": _VERSION, "folder": folder.name, "each": each, "tables": list(tables)}
    for name in ("categories", "federation", "metrics", "voc_year", "split"):
        header[name] = getattr(dataset, name)
    _write_json(path, [header, *_chunks(rows)])


def read_pack(path: Path) -> Dataset:
    try:
        chunks = _read_json(path)
        header = next(chunks)
        version, folder, each = header["version"], path.with_name(header["folder"]), header["each"]
    except (ValueError, KeyError, TypeError, StopIteration) as error:
        raise UserError(f"{path} is not the description that data_prep.pack writes") from error
    if version > _VERSION:
        raise UserError(f"{path} was packed by a newer release; upgrade ovwsod_jax")
    shard = functools.cache(lambda number: str(_shard(folder, number)))
    records = []
    for i, (id, name, size, digest, *texts) in enumerate(row for rows in chunks for row in rows):
        file, packed = f"{folder.name}/{i}_{name}", _Packed(shard(i // each), i % each)
        fields: list[Any] = [id, file, tuple(size), digest, *map(tuple, texts), packed]
        records.append(Record(*fields))

    def table(name: str) -> Iterator[tuple[Record, Any]]:
        rows = (row for rows in _read_json(folder / f"{name}{shards.SUFFIX}") for row in rows)
        return zip(records, rows, strict=True)

    def load_masks() -> dict[Path, Any]:
        return {record.path: list(map(masks.parse, row)) for record, row in table("masks")}

    objects = functools.cache(lambda: {r.file: _objects(*row) for r, row in table("objects")})
    return Dataset(
        path,
        tuple(records),
        (lambda record: objects()[record.file]) if "objects" in header["tables"] else None,
        tuple(header["categories"]),
        load_masks if "masks" in header["tables"] else None,
        header["federation"] and Federation(*header["federation"]),
        *(header[name] for name in ("metrics", "voc_year", "split")),
    )


def _shard(folder: Path, number: int) -> Path:
    return folder / f"images-{number:05}{shards.SUFFIX}"


def _bytes_of(record: Record) -> bytes:
    with record.image.open("rb") as file:
        return file.read()


def _plain(objects: Objects) -> list[Any]:
    boxes, names, difficult, areas, _ = objects
    return [boxes.tolist(), names, difficult.tolist(), None if areas is None else areas.tolist()]


def _objects(boxes: list, names: list, difficult: list, areas: list | None) -> Objects:
    known = None if areas is None else np.array(areas)
    return Objects(np.reshape(boxes, (-1, 4)), tuple(names), np.array(difficult, bool), known)


def _chunks(rows: Sequence[Any]) -> Iterator[Sequence[Any]]:
    return (rows[start : start + _ROWS] for start in range(0, len(rows), _ROWS))


def _write_json(path: Path, values: Iterable[Any]) -> None:
    with shards.writing(path, compress=True) as append:
        for value in values:
            append(json.dumps(value).encode())


def _read_json(path: Path) -> Iterator[Any]:
    return map(json.loads, shards.read_all(str(path)))
