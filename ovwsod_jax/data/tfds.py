"""Data sets that TFDS has prepared as ArrayRecord files, in the layout of its VOC, COCO or LVIS."""

import collections
import io
import re
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

import numpy as np

from ovwsod_jax.data import masks
from ovwsod_jax.data.images import read_image, read_size
from ovwsod_jax.data.parallel import map_on_hosts
from ovwsod_jax.data.records import Dataset, Federation, Objects, Record, tidy
from ovwsod_jax.errors import UserError, first_line
from ovwsod_jax.files import Bytes, file_digest

SCHEME = "tfds://"
# The most training images of one of LVIS's rare classes, and of a common one.
_RARE, _COMMON = 10, 100


class _Example(NamedTuple):
    """An image among the examples of a split."""

    examples: Any
    position: int

    def open(self, _: str) -> IO[bytes]:
        return io.BytesIO(self.examples[self.position]["image"])


class _Row(NamedTuple):
    """What is kept of an example."""

    order: Any
    position: int
    name: str
    size: tuple[int, int]
    digest: str
    objects: Objects
    captions: tuple[str, ...]
    absent: list[str]
    partial: list[str]


def read_tfds(source: str) -> Dataset:
    """`tfds://<name>/<split>`. TFDS shuffles, so images are put back in the order of their ids."""
    name, _, split = source.removeprefix(SCHEME).rpartition("/")
    builder, examples = _open(source, name, split)
    features = builder.info.features
    names, is_voc = features["objects"]["label"].names, "is_difficult" in features["objects"]
    rows = map_on_hosts(lambda i: _row(examples[i], i, names, is_voc), range(len(examples)))
    rows.sort(key=lambda row: row.order)
    records = tuple(_record(row, examples, is_voc) for row in rows)
    objects = {record.file: row.objects for record, row in zip(records, rows, strict=True)}

    def load_masks() -> dict[Path, Any]:
        def of(row: _Row) -> list[masks.Runs]:
            images = examples[row.position]["objects"]["segmentation"]
            return [masks.from_pixels(read_image(Bytes("", x))[..., 0] > 0) for x in images]

        return dict(zip((r.path for r in records), map_on_hosts(of, rows), strict=True))

    federation = None
    if "neg_category_ids" in features:
        counted = split if "train" not in builder.info.splits else "train"
        federation = _federation(rows, names, _open(source, name, counted)[1])
    year = re.search(r"20\d\d", name) if is_voc else None
    return Dataset(
        Path(source),
        records,
        (lambda r: objects[r.file]) if any(each.names for each in objects.values()) else None,
        () if is_voc else tuple(names),
        load_masks if "segmentation" in features["objects"] else None,
        federation,
        "voc" if is_voc else "coco",
        f"VOC{year[0]}" if year else "",
        split,
    )


def _open(source: str, name: str, split: str) -> tuple[Any, Any]:
    """From the prepared files alone, which needs neither TensorFlow nor the network."""
    import grain

    try:
        from tensorflow_datasets.core.decode import DeserializeMethod
        from tensorflow_datasets.core.example_parser import ExampleParserNp
        from tensorflow_datasets.core.read_only_builder import builder_from_files
    except ImportError as error:
        raise UserError(
            f'{source} needs the extra "cloud": pip install "ovwsod_jax[cloud]"'
        ) from error
    try:
        builder = builder_from_files(name)
        if not {"label", "bbox"} <= set(builder.info.features["objects"].keys()):
            raise KeyError("its objects have no label or no bbox")
        # Its own decoding would turn every image and mask into pixels, at each look.
        raw = builder.as_data_source(split, deserialize_method=DeserializeMethod.RAW_BYTES)
        parser = ExampleParserNp(builder.info.features.get_serialized_info())
        return builder, grain.MapDataset.source(raw).map(parser.parse_example)
    except Exception as error:  # TFDS raises many unrelated types.
        raise UserError(
            f"cannot read {source}: {first_line(error).rstrip('.')}. Expected "
            f"{SCHEME}<name>/<split> of a VOC, COCO or LVIS set, prepared in TFDS_DATA_DIR with "
            "file_format=array_record"
        ) from error


def _row(example: dict[str, Any], position: int, names: list[str], is_voc: bool) -> _Row:
    def named(labels: Any) -> list[str]:
        return [names[label] for label in labels]

    id, given = example.get("image/id"), example["objects"]
    name = PurePosixPath(_text(example.get("image/filename", f"{id or position:012}.jpg"))).name
    image = Bytes(name, example["image"])
    size, labels = read_size(image), tuple(named(given["label"]))
    # They are float32 shares of the sides. The files that they came from have two decimals.
    boxes = np.round(np.reshape(given["bbox"], (-1, 4))[:, [1, 0, 3, 2]] * (size[::-1] * 2), 2)
    difficult = given.get("is_difficult", given.get("is_crowd", [False] * len(labels)))
    areas = np.array(given["area"], float) if "area" in given else None
    objects = Objects(boxes - (is_voc, is_voc, 0, 0), labels, np.array(difficult, bool), areas)
    captions = map(tidy, map(_text, example.get("captions", {}).get("text", ())))
    return _Row(
        name if id is None else int(id),
        position,
        name,
        size,
        file_digest(image),
        objects,
        tuple(filter(None, captions)),
        named(example.get("neg_category_ids", ())),
        named(example.get("not_exhaustive_category_ids", ())),
    )


def _record(row: _Row, examples: Any, is_voc: bool) -> Record:
    _, names, difficult, *_ = row.objects
    tags = {name for name, hard in zip(names, difficult, strict=True) if is_voc or not hard}
    fields = row.size, row.digest, tuple(sorted(tags)), row.captions, ()
    file = f"tfds/{row.position}_{row.name}"
    return Record(PurePosixPath(row.name).stem, file, *fields, _Example(examples, row.position))


def _federation(rows: list[_Row], names: list[str], training: Any) -> Federation:
    """TFDS drops the classes' frequencies, so they are counted again."""
    labels = map_on_hosts(lambda i: set(training[i]["objects"]["label"]), range(len(training)))
    counts = collections.Counter(names[label] for own in labels for label in own)
    return Federation(
        {name: "rcf"[(counts[name] > _RARE) + (counts[name] > _COMMON)] for name in names},
        {name: counts[name] for name in names},
        [row.absent for row in rows],
        [row.partial for row in rows],
    )


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)
