"""Reading what CoDet learns from: images with boxes, and images with captions."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from ovwsod_jax.codet import concepts
from ovwsod_jax.codet.examples import usable
from ovwsod_jax.codet.settings import check, uses_captions
from ovwsod_jax.data.cache import roots
from ovwsod_jax.data.masks import Mask
from ovwsod_jax.data.records import Dataset, Objects, Record
from ovwsod_jax.data.sources import read_dataset
from ovwsod_jax.engine.method import Training
from ovwsod_jax.errors import UserError
from ovwsod_jax.files import as_path, digest, digest_each, file_digest

_log = logging.getLogger(__name__)


def read(config: ConfigDict) -> Training:
    """The classes are those that `data.train` lists, then any other concepts that the user did."""
    check(config)
    cache = as_path(config.data.cache)
    if uses_captions(config) and not config.data.captions:
        raise UserError("pass the captions as --config.data.captions=<a table or a COCO file>")
    dataset = read_dataset(config.data.train, cache)
    if config.model.mask_channels and dataset.read_objects:
        if not dataset.load_masks:
            raise UserError(f"{dataset.source} has no masks; set model.mask_channels to 0")
        dataset = dataset.with_masks()
    boxed, boxes_digest = _with_boxes(config, dataset)
    known = {name.casefold() for name in boxed.categories}
    more = [name for name in concepts.listed(config.concepts) if name.casefold() not in known]
    classes, splits = (*boxed.categories, *more), {"train": boxed}
    files = (config.text.classes_file, config.text.concepts_file)
    content = [boxes_digest, classes, [file and file_digest(as_path(file)) for file in files]]
    if uses_captions(config):
        captioned = concepts.index(
            read_dataset(config.data.captions, cache), config.concepts, roots(config.data)
        )
        content += [
            captioned.classes,
            digest_each((r.digest, r.captions, r.mentions) for r in captioned.records),
        ]
        splits["captions"] = captioned
    return Training(splits, classes, digest(content), boxed.classes)


def _with_boxes(config: ConfigDict, dataset: Dataset) -> tuple[Dataset, str]:
    """The images to train on, tagged by their objects; and their digest."""
    objects: dict[Path, Objects] = {}
    records: list[Record] = []
    for record in dataset.records if dataset.read_objects else ():
        assert dataset.read_objects
        every = dataset.read_objects(record)
        if (own := usable(every, record.size)).names or config.train.empty_images:
            objects[record.path] = every if config.loss.ignore_difficult else own
            records.append(dataclasses.replace(record, tags=tuple(sorted(set(own.names)))))
    if not any(record.tags for record in records):
        raise UserError(
            f"{dataset.source} has no boxes; CoDet needs them for some classes, from a COCO file "
            "or a VOC list, and takes captions as data.captions"
        )
    boxed = dataclasses.replace(
        dataset,
        records=tuple(records),
        read_objects=lambda record: objects[record.path],
        categories=dataset.vocabulary,
    )
    counts = len(boxed.tagged), len(dataset.records), len(boxed.classes), len(boxed.categories)
    _log.info("boxes: in %d of %d images, for %d of %d classes", *counts)
    content: list[Any] = [
        (r.digest, objects[r.path].boxes.tolist(), objects[r.path].names) for r in records
    ]
    shapes = [digest(_plain(own.masks)) for own in objects.values() if own.masks]
    if config.loss.ignore_difficult:
        content.append([own.difficult.tolist() for own in objects.values()])
    return boxed, digest(content + shapes)


def _plain(masks: Sequence[Mask]) -> list[Any]:
    return [mask if isinstance(mask, dict) else [part.tolist() for part in mask] for mask in masks]
