"""Folders of images: to detect in, or one for each class."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from ovwsod_jax.data import images
from ovwsod_jax.data.records import Dataset, Record, tidy
from ovwsod_jax.errors import UserError
from ovwsod_jax.files import in_bucket, listed

PICTURE_SUFFIX = ".boxes.jpg"
# What archives and photo programs leave behind.
_LITTER = (".", "__MACOSX", "@eaDir")
_SPLITS = {"train", "val", "valid", "validation", "test"}
_log = logging.getLogger(__name__)


def read_folders(path: Path) -> Dataset:
    """A folder's name tags every image below it, unless it starts with an underscore."""
    files = list(_images_below(path))
    inner = [(file, file.parts[len(path.parts)]) for file in files if file.parent != path]
    if not inner:
        return Dataset(path, tuple(map(Record.listed, files)))
    names = {name for _, name in inner}
    if {name.casefold() for name in names} <= _SPLITS:
        raise UserError(f"{path} holds splits, not classes; give one, such as {path / min(names)}")
    if "JPEGImages" in names:
        raise UserError(f"{path} is laid out like VOC; give one of its lists, in ImageSets/Main")
    if loose := len(files) - len(inner):
        _log.warning("leaving out %d images of %s that are in no class's folder", loose, path)
    tagged = (Record.listed(f, () if name.startswith("_") else [tidy(name)]) for f, name in inner)
    return Dataset(path, tuple(tagged))


def merged(dataset: Dataset) -> Dataset:
    """A photograph that was copied into several folders is one image, with all their tags."""
    records: dict[str, Record] = {}
    for record in dataset.records:
        first = records.get(record.digest, record)
        records[record.digest] = replace(first, tags=tuple(sorted({*first.tags, *record.tags})))
    return replace(dataset, records=tuple(records.values()))


def find_images(paths: Iterable[Path]) -> list[Path]:
    """The given files, and the images anywhere in the given folders, each once."""
    found: dict[Path, Path] = {}
    for path in paths:
        files = list(_images_below(path)) if path.is_dir() else [path]
        if not files:
            raise UserError(f"{path} holds no images")
        for file in files:
            found.setdefault(file.resolve(), file)
    return list(found.values())


def _images_below(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Links are followed, but not round in circles."""
    if (real := folder if in_bucket(folder) else folder.resolve()) in above:
        return
    for path in listed(folder):
        if path.name.startswith(_LITTER) or path.name.endswith(PICTURE_SUFFIX):
            continue
        is_image = path.suffix.lower() in images.SUFFIXES
        if not (is_image and in_bucket(path)) and path.is_dir():
            yield from _images_below(path, (*above, real))
        elif is_image:
            yield path
