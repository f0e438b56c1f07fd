"""Drawn data sets for the quick starts. They are ordinary files, read by the ordinary readers.

| `scenes://<split>/N` | N images with |
| --- | --- |
| train | a table of tags |
| captions | a table of captions |
| boxes | a COCO file; they show only the BASE kinds |
| val, test | the VOC layout |
| coco_val, coco_test | a COCO file, for the images of val and test |
"""

import collections
import csv
import re
from collections.abc import Iterable
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from tqdm import trange

from ovwsod_jax.data.painting import KINDS, Object, scene
from ovwsod_jax.errors import UserError
from ovwsod_jax.files import replacing, write_json

SCHEME = "scenes://"
BASE = ("ball", "flower", "tile")
_VERSION = 1
# The seed of each split's images, and the file that lists them.
_SPLITS = {
    "train": (0, "tags.csv"),
    "val": (1, "ImageSets/Main/val.txt"),
    "test": (2, "ImageSets/Main/test.txt"),
    "coco_val": (1, "val.json"),
    "coco_test": (2, "test.json"),
    "boxes": (3, "boxes.json"),
    "captions": (4, "captions.csv"),
}
_NUMBERS = ("a", "two", "three", "four")
_SENTENCES = ("{}", "a picture of {}", "{} on a mottled wall", "someone has painted {}")

_Scenes = dict[str, list[Object]]


def draw(source: str, cache: Path) -> Path:
    """Draws the scenes unless they are there already, and gives the file that lists them."""
    parsed = re.fullmatch(rf"{SCHEME}({'|'.join(_SPLITS)})/([1-9]\d{{0,5}})", source)
    if not parsed:
        raise UserError(f"{source} should look like {SCHEME}train/200; or use {', '.join(_SPLITS)}")
    split, count = parsed[1], int(parsed[2])
    (seed, name), root = _SPLITS[split], cache / "scenes" / f"v{_VERSION}-{split}-{count}"
    index = root / name
    if index.exists():
        return index

    folder = root / ("JPEGImages" if index.suffix == ".txt" else "images")
    scenes: _Scenes = {}
    for i in trange(count, desc=f"drawing {split} scenes", unit=" images", mininterval=1):
        name = f"{split}{i:05}"
        rng = np.random.default_rng([seed, i])
        image, scenes[name] = scene(rng, BASE if split == "boxes" else KINDS)
        with replacing(folder / f"{name}.jpg") as temporary:
            image.save(temporary, "JPEG", quality=92)

    if index.suffix == ".json":
        _write_coco(index, scenes)
    elif index.suffix == ".txt":
        for name, objects in scenes.items():
            _write_annotation(root / "Annotations" / f"{name}.xml", objects)
        _write_rows(index, ([name] for name in scenes))
    else:
        column, describe = ("tags", _tags) if split == "train" else ("caption", _caption)
        rows = [(f"images/{name}.jpg", describe(objects)) for name, objects in scenes.items()]
        _write_rows(index, [("image", column), *rows])
    return index


def _tags(objects: list[Object]) -> str:
    return ", ".join(sorted({kind for kind, _ in objects}))


def _caption(objects: list[Object]) -> str:
    counts = collections.Counter(kind for kind, _ in objects)
    *others, last = (f"{_NUMBERS[n - 1]} {kind}{'s' * (n > 1)}" for kind, n in counts.items())
    things = f"{', '.join(others)} and {last}" if others else last
    return _SENTENCES[objects[0][1][0] % len(_SENTENCES)].format(things).capitalize() + "."


def _write_rows(path: Path, rows: Iterable[Iterable[str]]) -> None:
    with replacing(path) as temporary, temporary.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


def _write_coco(path: Path, scenes: _Scenes) -> None:
    objects = [
        {"image_id": i, "category_id": KINDS.index(kind) + 1, "bbox": [x1, y1, x2 - x1, y2 - y1]}
        for i, own in enumerate(scenes.values(), 1)
        for kind, (x1, y1, x2, y2) in own
    ]
    content = {
        "images": [{"id": i, "file_name": f"images/{n}.jpg"} for i, n in enumerate(scenes, 1)],
        "categories": [{"id": i, "name": kind} for i, kind in enumerate(KINDS, 1)],
        "annotations": [{"id": i} | row for i, row in enumerate(objects, 1)],
    }
    write_json(path, content, indent=None)


def _write_annotation(path: Path, objects: list[Object]) -> None:
    root = ElementTree.Element("annotation")
    for kind, (x1, y1, x2, y2) in objects:
        element = ElementTree.SubElement(root, "object")
        ElementTree.SubElement(element, "name").text = kind
        box = ElementTree.SubElement(element, "bndbox")
        for corner, value in {"xmin": x1 + 1, "ymin": y1 + 1, "xmax": x2, "ymax": y2}.items():
            ElementTree.SubElement(box, corner).text = str(value)
    with replacing(path) as temporary:
        ElementTree.ElementTree(root).write(temporary)
