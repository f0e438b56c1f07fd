"""What the scripts share."""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ovwsod_jax.data import coco, images
from ovwsod_jax.errors import UserError
from ovwsod_jax.files import write_json


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except (UserError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("interrupted; run the same command again")


def keep_objects(
    content: dict[str, Any],
    categories: Sequence[dict[str, Any]],
    source: Path,
    target: Path,
    drop_images: bool,
) -> None:
    """Writes the objects of these categories, and with `drop_images` only images that have one."""
    ids = {str(row["id"]) for row in categories}
    objects = [row for row in content.get("annotations", []) if str(row["category_id"]) in ids]
    used = {str(row["image_id"]) for row in objects}
    rows = [row for row in content["images"] if str(row["id"]) in used or not drop_images]
    if rows and target.parent.resolve() != source.parent.resolve():
        # Away from its source, the file must say where the images are.
        way = way_to(coco.image_folder(source, coco.file_name(rows[0])), target)
        rows = [row | {"file_name": f"{way}/{coco.file_name(row)}"} for row in rows]
    write_json(target, content | {"images": rows, "annotations": objects}, indent=None)
    print(f"{target}: {len(objects)} objects in {len(rows)} images")


def way_to(folder: Path, file: Path) -> str:
    """How `file` names `folder`."""
    return Path(os.path.relpath(folder.resolve(), file.parent.resolve())).as_posix()


def images_below(folder: Path) -> Iterator[tuple[str, str]]:
    """The stem of each image, and its path from `folder`."""
    if not folder.is_dir():
        raise UserError(f"there is no folder {folder}")
    for parent, _, names in os.walk(folder, followlinks=True):
        start = "".join(f"{part}/" for part in Path(parent).relative_to(folder).parts)
        for name in sorted(names):
            stem, suffix = os.path.splitext(name)
            if suffix.lower() in images.SUFFIXES:
                yield stem, start + name
