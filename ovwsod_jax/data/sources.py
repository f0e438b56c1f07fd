"""Telling data sets apart by their path."""

from pathlib import Path

from ovwsod_jax import hosts
from ovwsod_jax.data import coco, folders, limits, packs, scenes, shards, table, tfds, voc
from ovwsod_jax.data.opening import opened
from ovwsod_jax.data.records import Dataset
from ovwsod_jax.data.spelling import respelled
from ovwsod_jax.errors import UserError
from ovwsod_jax.files import as_path

_READERS = {".txt": voc.read_voc, ".json": coco.read_coco, shards.SUFFIX: packs.read_pack}
_READERS |= dict.fromkeys(table.SUFFIXES, table.read_table)
_SHEETS = (".xlsx", ".xls", ".ods", ".numbers")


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
    read = folders.read_folders if path.is_dir() else _READERS.get(path.suffix.lower())
    if not read:
        raise UserError(
            f"{source} is not a folder, a table (.csv, .tsv, .jsonl), a VOC list (.txt), "
            f"a COCO file (.json) or a packed set ({shards.SUFFIX})"
            + "; save the sheet as CSV"
            * (path.suffix.lower() in _SHEETS)
        )
    dataset = respelled(read(path))
    if not dataset.records:
        raise UserError(f"{source} lists no images")
    limits.check(len(dataset.vocabulary), "classes", source)
    dataset = opened(dataset, cache)
    return folders.merged(dataset) if read is folders.read_folders else dataset
