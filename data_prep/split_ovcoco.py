"""Makes the OV-COCO split from COCO's instance files: 48 base classes and 17 novel ones.

    python -m data_prep.split_ovcoco datasets/coco/annotations/instances_{train,val}2017.json

It writes <train>_base.json with the base objects, and <val>_base_novel.json with both kinds. Each
keeps the images that have such an object, and lists all 80 categories.
"""

import argparse
import os
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

from ovwsod_jax.data import coco
from ovwsod_jax.errors import UserError
from ovwsod_jax.files import write_json

BASE = frozenset(
    """person bicycle car motorcycle train truck boat bench bird horse sheep bear zebra giraffe
    backpack handbag suitcase frisbee skis kite surfboard bottle fork spoon bowl banana apple
    sandwich orange broccoli carrot pizza donut chair bed toilet tv laptop mouse remote microwave
    oven toaster refrigerator book clock vase toothbrush""".split()
)
NOVEL = frozenset(
    """airplane bus cat dog cow elephant umbrella tie snowboard skateboard cup knife cake couch
    keyboard sink scissors""".split()
)


def keep(source: Path, names: Collection[str], target: Path) -> None:
    """Writes the objects of these classes, and their images."""
    content = coco.read_json(source)
    entries, categories = coco.parse(content, source)
    if lacking := sorted((BASE | NOVEL) - set(categories)):
        raise UserError(f"{source} is not one of COCO's instance files: it has no {lacking[0]}")
    ids = {str(row["id"]) for row in content["categories"] if row["name"] in names}
    objects = [row for row in content.get("annotations", []) if str(row["category_id"]) in ids]
    used = {str(row["image_id"]) for row in objects}
    images = [row for row in content["images"] if str(row["id"]) in used]
    if images and target.parent.resolve() != source.parent.resolve():
        # Away from its source, the file must say where the images are.
        folder = coco.image_folder(source, entries[0].file_name).resolve()
        way = Path(os.path.relpath(folder, target.parent.resolve()))
        images = [row | {"file_name": (way / row["file_name"]).as_posix()} for row in images]
    write_json(target, content | {"images": images, "annotations": objects}, indent=None)
    print(f"{target}: {len(objects)} objects in {len(images)} images")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("train", type=Path, help="such as instances_train2017.json")
    parser.add_argument("val", type=Path, help="such as instances_val2017.json")
    parser.add_argument("--out", type=Path, help="the folder to write to; by default, theirs")
    args = parser.parse_args(argv)
    try:
        for source, names, ending in (
            (args.train, BASE, "base"),
            (args.val, BASE | NOVEL, "base_novel"),
        ):
            keep(source, names, (args.out or source.parent) / f"{source.stem}_{ending}.json")
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
