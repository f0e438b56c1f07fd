"""What `predict` writes: detections.json and a picture of each image."""

import os
from collections.abc import Sequence
from pathlib import Path

from ovwsod_jax.data.folders import PICTURE_SUFFIX
from ovwsod_jax.data.images import read_image
from ovwsod_jax.data.parallel import prefetch
from ovwsod_jax.data.records import Found, Record
from ovwsod_jax.files import replacing, write_json
from ovwsod_jax.serving.drawing import draw


def write_detections(
    path: Path, records: Sequence[Record], found: Sequence[Found], classes: Sequence[str]
) -> None:
    rows = [
        {
            "file": str(record.path),
            "box": [round(value, 2) for value in box],
            "label": classes[label],
            "score": float(f"{score:.6g}"),
        }
        | ({"mask": each.masks[i]} if each.masks else {})
        for record, each in zip(records, found, strict=True)
        for i, (box, score, label) in enumerate(zip(*(x.tolist() for x in each[:3]), strict=True))
    ]
    write_json(path, rows, indent=None)


def write_pictures(
    folder: Path,
    records: Sequence[Record],
    found: Sequence[Found],
    classes: Sequence[str],
    threshold: float,
) -> None:
    names = relative_names(records)

    def write(i: int) -> None:
        picture = draw(read_image(records[i].image), found[i], classes, threshold)
        with replacing(folder / f"{names[i]}{PICTURE_SUFFIX}") as temporary:
            picture.save(temporary, "JPEG", quality=90)

    list(prefetch(write, range(len(names))))


def relative_names(records: Sequence[Record]) -> list[str]:
    """Each image's path below their common folder, so that no two are the same."""
    paths = [Path(os.path.abspath(record.file)) for record in records]
    common = os.path.commonpath([path.parent for path in paths]) if paths else ""
    return [path.relative_to(common).as_posix() for path in paths]
