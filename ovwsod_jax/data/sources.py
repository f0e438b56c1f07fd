"""Telling data sets apart by their path."""

from collections.abc import Iterable
from pathlib import Path

from ovwsod_jax.data import coco, images, scenes, table, voc
from ovwsod_jax.data.records import Dataset
from ovwsod_jax.errors import UserError


def read_dataset(source: str, cache: Path) -> Dataset:
    path = scenes.draw(source, cache) if source.startswith(scenes.SCHEME) else Path(source)
    path = path.expanduser()
    if not path.exists():
        raise UserError(f"the data set {source} does not exist")
    if path.suffix.lower() == ".txt":
        dataset = voc.read_voc(path)
    elif path.suffix.lower() == ".json":
        dataset = coco.read_coco(path)
    elif path.suffix.lower() in table.SUFFIXES:
        dataset = table.read_table(path)
    else:
        raise UserError(
            f"{source} is not a VOC list (.txt), a COCO file (.json) "
            "or a table (.csv, .tsv, .jsonl)"
        )
    if not dataset.records:
        raise UserError(f"{source} lists no images")
    return dataset


def find_images(paths: Iterable[Path], skip_suffix: str) -> list[Path]:
    """The given files, and the images anywhere in the given folders, each once."""
    found: dict[Path, Path] = {}
    for path in paths:
        files = [path]
        if path.is_dir():
            files = [
                file
                for file in sorted(path.rglob("[!.]*"))
                if file.suffix.lower() in images.SUFFIXES
                and file.is_file()
                and not file.name.endswith(skip_suffix)
            ]
            if not files:
                raise UserError(f"{path} holds no images")
        for file in files:
            found.setdefault(file.resolve(), file)
    return list(found.values())
