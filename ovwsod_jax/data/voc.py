"""The PASCAL VOC layout: a list in ImageSets/Main, with JPEGImages and Annotations."""

import math
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from ovwsod_jax.data import limits
from ovwsod_jax.data.images import SUFFIXES
from ovwsod_jax.data.parallel import map_on_hosts
from ovwsod_jax.data.records import Dataset, Objects, Record, read_text
from ovwsod_jax.errors import UserError
from ovwsod_jax.files import absolute, listed


def read_voc(path: Path) -> Dataset:
    """Tags are the names of an image's objects, difficult ones included.

    A list with no XML files at all, such as VOC2012's test list, gives images alone.
    """
    root = absolute(path).parent.parent.parent
    if not (root / "JPEGImages").is_dir():
        raise UserError(
            f"{path} is read as a VOC list, <root>/ImageSets/Main/<split>.txt, "
            f"but there is no folder {root / 'JPEGImages'}"
        )
    images = {
        file.stem: file
        for file in sorted((root / "JPEGImages").iterdir(), key=lambda f: (f.suffix == ".jpg", f))
        if file.suffix.lower() in SUFFIXES
    }
    ids: dict[str, None] = {}
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if name := line.strip():
            if name not in images and re.search(r"\s-?[01]$", name):
                raise UserError(f"{path}, line {number}: this is one class's list, not a split's")
            ids[name] = None

    def annotation(name: str) -> Path:
        return root / "Annotations" / f"{name}.xml"

    # VOC2012's test images come with XML for a few people only, which must not pass for truth.
    present = [name for name in ids if name in images]
    annotated = {file.name.casefold() for file in listed(root / "Annotations")}
    missing = [name for name in present if annotation(name).name.casefold() not in annotated]
    is_bare = bool(missing) and (
        len(missing) == len(present) or (root.name, path.stem) == ("VOC2012", "test")
    )
    if missing and not is_bare:
        raise UserError(
            f"{len(missing)} images of {path} have no annotation, such as {annotation(missing[0])}"
        )

    def tags(name: str) -> tuple[str, ...]:
        return () if is_bare or name not in images else _elements(annotation(name))[0]

    files = (images.get(name, root / "JPEGImages" / f"{name}.jpg") for name in ids)
    records = tuple(map(Record.listed, files, map_on_hosts(tags, list(ids)), strict=True))
    read = None if is_bare else lambda record: read_objects(annotation(record.id))
    return Dataset(path, records, read, voc_year=root.name)


def read_objects(path: Path) -> Objects:
    """The boxes of an XML file, moved from its 1-based inclusive pixels to 0-based edges."""
    names, elements = _elements(path)
    boxes = np.zeros((len(names), 4))
    difficult = np.zeros(len(names), bool)
    for i, element in enumerate(elements):
        where = f"{path}, object {i + 1}"
        for j, corner in enumerate(("xmin", "ymin", "xmax", "ymax")):
            text = element.findtext(f"{{*}}bndbox/{{*}}{corner}", "")
            try:
                boxes[i, j] = float(text)
            except ValueError:
                boxes[i, j] = math.nan
            if not math.isfinite(boxes[i, j]):
                raise UserError(f"{where}: <{corner}> is {text!r}, not a number")
        flag = element.findtext("{*}difficult", "").strip().lower()
        difficult[i] = flag in ("1", "1.0", "true")
    corners = np.sort(boxes.reshape(-1, 2, 2), axis=1).reshape(-1, 4)
    return Objects(corners - (1, 1, 0, 0), names, difficult)


def _elements(path: Path) -> tuple[tuple[str, ...], list[ElementTree.Element]]:
    try:
        elements = ElementTree.fromstring(path.read_bytes()).findall("{*}object")
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UserError(f"{path} is not readable XML: {error}") from error
    limits.check(len(elements), "objects", path)
    names = tuple(element.findtext("{*}name", "").strip() for element in elements)
    if not all(names):
        raise UserError(f"{path}, object {names.index('') + 1}: it has no <name>")
    return names, elements
