"""COCO's JSON files: instances, captions, LVIS, and the CoDet authors' captions with tags."""

import collections
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ovwsod_jax.data import limits, masks
from ovwsod_jax.data.records import (
    Dataset,
    Federation,
    Objects,
    Record,
    read_text,
    tidy,
)
from ovwsod_jax.errors import UserError
from ovwsod_jax.files import absolute, folders_in, in_bucket, is_file

_TRIED = 20


class Entry(NamedTuple):
    """What a file says about one image."""

    file_name: str
    objects: Objects
    captions: list[str]
    mentions: list[str]


def read_coco(path: Path) -> Dataset:
    """Images and categories come in the order of their ids. Crowds do not count as tags."""
    content = read_json(path)
    entries, categories = parse(content, path)
    if not entries:
        return Dataset(path, ())
    folder = image_folder(
        path, *(entry.file_name for entry in entries[:: len(entries) // _TRIED + 1])
    )

    def record(entry: Entry) -> Record:
        image, (_, names, crowd, *_) = folder / entry.file_name, entry.objects
        tags = [name for name, many in zip(names, crowd, strict=True) if not many] + entry.mentions
        return Record.listed(image, tags, entry.captions, entry.mentions)

    objects = {folder / entry.file_name: entry.objects for entry in entries}
    if len(objects) < len(entries):
        ((name, _),) = collections.Counter(e.file_name for e in entries).most_common(1)
        raise UserError(f"{path} lists an image twice, such as {name}")
    has_boxes = any(entry.objects.names for entry in entries)
    read_objects = (lambda record: objects[record.path]) if has_boxes else None
    has_masks = has_boxes and any(row.get("segmentation") for row in content["annotations"])

    def load_masks() -> dict[Path, Any]:
        entries, _ = parse(read_json(path), path, with_masks=True)
        return {folder / entry.file_name: entry.objects.masks for entry in entries}

    records, federation = tuple(map(record, entries)), _federation(content, path)
    return Dataset(
        path,
        records,
        read_objects,
        categories,
        load_masks if has_masks else None,
        federation,
        "coco",
    )


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except RecursionError as error:
        raise UserError(f"{path} is not readable JSON: it is nested too deeply") from error
    except ValueError as error:
        raise UserError(f"{path} is not readable JSON: {error}") from error
    if not isinstance(content, dict) or not isinstance(content.get("images"), list):
        raise UserError(f'{path} is not a COCO file: it has no list named "images"')
    return content


def parse(
    content: dict[str, Any], path: Path, with_masks: bool = False
) -> tuple[list[Entry], tuple[str, ...]]:
    """The images and the names of the categories, without opening any image."""
    where = "categories"
    try:
        names = {id: _name(row) for id, row in _by_id(content.get("categories") or [])}
        where = "images"
        images = dict(_by_id(content["images"]))
        captions = {id: list(_texts(row.get("captions", []))) for id, row in images.items()}
        objects: dict[str, list[tuple[Any, ...]]] = {id: [] for id in images}
        for number, row in enumerate(content.get("annotations") or [], 1):
            where = f"annotation {number}"
            if "caption" in row:
                _look_up(captions, row["image_id"], "image").extend(_texts(row["caption"]))
            else:
                mask = masks.parse(row.get("segmentation")) if with_masks else None
                _look_up(objects, row["image_id"], "image").append((*_object(row, names), mask))
        entries = []
        for id, row in images.items():
            where = f"image {id}"
            limits.check(len(objects[id]), "objects", f"{path}, {where},")
            boxes, labels, crowd, areas, shapes = (
                zip(*objects[id], strict=True) if objects[id] else [()] * 5
            )
            own = Objects(
                np.reshape(boxes, (-1, 4)), labels, np.array(crowd, bool), np.array(areas)
            )
            own = own._replace(masks=shapes) if with_masks else own
            mentions = [_look_up(names, i, "category") for i in row.get("pos_category_ids", [])]
            entries.append(Entry(file_name(row), own, captions[id], mentions))
    except KeyError as error:
        raise UserError(f"{path}, {where}: the field {error} is missing") from error
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise UserError(f"{path}, {where}: {error}") from error
    return entries, tuple(dict.fromkeys(names.values()))


def file_name(image: dict[str, Any]) -> str:
    """LVIS borrows COCO's images, and gives their address: it ends in their folder and name."""
    if "neg_category_ids" in image and image.get("file_name", "COCO_").startswith("COCO_"):
        return "/".join(image["coco_url"].split("/")[-2:])
    return image["file_name"].replace("\\", "/")


def _federation(content: dict[str, Any], path: Path) -> Federation | None:
    if not any("neg_category_ids" in row for row in content["images"]):
        return None
    categories = dict(_by_id(content.get("categories") or []))
    images = [row for _, row in _by_id(content["images"])]
    names = {id: _name(row) for id, row in categories.items()}

    def listed(field: str) -> list[list[str]]:
        return [[_look_up(names, id, "category") for id in row[field]] for row in images]

    try:
        return Federation(
            {names[id]: row["frequency"] for id, row in categories.items()},
            {names[id]: int(row["image_count"]) for id, row in categories.items()},
            listed("neg_category_ids"),
            listed("not_exhaustive_category_ids"),
        )
    except KeyError as error:
        raise UserError(f"{path} is an LVIS file, but the field {error} is missing") from error
    except (TypeError, ValueError) as error:
        raise UserError(f"{path}: {error}") from error


def image_folder(path: Path, *names: str) -> Path:
    """Where a file's images lie, told by any of these.

    `annotations/instances_val2017.json` means `val2017/`. Failing that they are beside the file or
    above it, or in the one folder at either place that has them.
    """
    here = absolute(path).parent
    roots = [here, here / "images", here.parent / "images", here.parent]
    below = [each for root in roots for each in folders_in(root)]
    named = [f for f in below if re.search(rf"(?<![^\W_]){re.escape(f.name)}(?![^\W_])", path.stem)]

    def holds(folder: Path) -> bool:
        return any(is_file(folder / name) for name in names)

    for folder in filter(holds, sorted(named, key=lambda f: -len(f.name)) + roots):
        return folder
    holding = sorted({f if in_bucket(f) else f.resolve() for f in below if holds(f)})
    if len(holding) > 1:
        raise UserError(f"{path}: both {holding[0]} and {holding[1]} hold {names[0]}")
    if not holding:
        raise UserError(f"{path}: there is no image {names[0]} in or below {here.parent}")
    return holding[0]


def _by_id(rows: list[dict[str, Any]]) -> list[tuple[str, dict[str, Any]]]:
    """Ids as text, since tools write 7 in one place and "7" in another; numbers sort by value."""
    keyed = {str(row["id"]): row for row in rows}
    if len(keyed) < len(rows):
        raise ValueError("two have the same id")
    return sorted(keyed.items(), key=lambda item: (len(item[0]), item[0]))


def _name(category: dict[str, Any]) -> str:
    if category["name"] is None or not (name := tidy(str(category["name"]))):
        raise ValueError(f"the one with the id {category['id']} has no name")
    return name


def _look_up(table: dict[str, Any], id: Any, kind: str) -> Any:
    if str(id) not in table:
        raise ValueError(f"no {kind} has the id {id!r}")
    return table[str(id)]


def _texts(value: Any) -> Iterator[str]:
    return map(str.strip, [value] if isinstance(value, str) else value)


def _object(row: dict[str, Any], names: dict[str, str]) -> tuple[Any, ...]:
    box = [float(value) for value in row["bbox"]]
    if len(box) != 4 or not all(map(math.isfinite, box)):
        raise ValueError(f"bbox is {row['bbox']}, not four numbers")
    (x1, x2), (y1, y2) = sorted((box[0], box[0] + box[2])), sorted((box[1], box[1] + box[3]))
    area = float(row.get("area") or abs(box[2] * box[3]))
    name = _look_up(names, row["category_id"], "category")
    return (x1, y1, x2, y2), name, bool(int(row.get("iscrowd") or 0)), area
