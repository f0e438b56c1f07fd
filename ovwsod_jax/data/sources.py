"""Telling data sets apart by their path."""

from collections.abc import Iterable
from pathlib import Path

from ovwsod_jax import hosts
from ovwsod_jax.data import coco, images, packs, scenes, shards, table, tfds, voc
from ovwsod_jax.data.records import Dataset
from ovwsod_jax.errors import UserError
from ovwsod_jax.files import as_path

_READERS = {".txt": voc.read_voc, ".json": coco.read_coco, shards.SUFFIX: packs.read_pack}
_READERS |= dict.fromkeys(table.SUFFIXES, table.read_table)


def read_dataset(source: str, cache: Path) -> Dataset:
    """Every process must call this, and each opens its share of the images."""
    if source.startswith(tfds.SCHEME):
        return tfds.read_tfds(source)
    if source.startswith(scenes.SCHEME):
        hosts.first(lambda: scenes.draw(source, cache))
        path = scenes.draw(source, cache)  # Drawn again only where the cache is not shared.
    else:
        path = as_path(source).expanduser()
    if not all(hosts.each(path.exists)):
        raise UserError(f"the data set {source} does not exist")
    if not (read := _READERS.get(path.suffix.lower())):
        raise UserError(
            f"{source} is not a VOC list (.txt), a COCO file (.json), a table (.csv, .tsv, .jsonl) "
            f"or a packed set ({shards.SUFFIX})"
        )
    dataset = read(path)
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
