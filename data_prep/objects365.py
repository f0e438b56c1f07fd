"""Readies Objects365 v2 for evaluation: corrects misspelt classes, and finds the images.

    python -m data_prep.objects365 objects365/zhiyuan_objv2_val.json objects365/val

It writes <annotations>_fixed.json. Images that are missing are left out, and counted.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from data_prep.common import images_below, one_line_errors, way_to
from ovwsod_jax.data import coco
from ovwsod_jax.errors import UserError
from ovwsod_jax.files import write_json

SPELLINGS = {
    "Bakset": "Basket",
    "Buttefly": "Butterfly",
    "Campel": "Camel",
    "Dinning Table": "Dining Table",
    "Extention Cord": "Extension Cord",
    "Hamimelon": "Hami melon",
    "Hotair ballon": "Hot air balloon",
    "Meat ball": "Meatball",
    "Moniter/TV": "Monitor/TV",
    "Mushroon": "Mushroom",
    "Table Teniis paddle": "Table Tennis paddle",
    "Tape Measur/ Ruler": "Tape Measure/ Ruler",
    "Tea pot": "Teapot",
}


def fix(source: Path, folder: Path, target: Path) -> None:
    content, paths, way = coco.read_json(source), dict(images_below(folder)), way_to(folder, target)
    coco.parse(content, source)
    images = [
        row | {"file_name": f"{way}/{paths[stem]}"}
        for row in content["images"]
        if (stem := Path(coco.file_name(row)).stem) in paths
    ]
    if not images:
        raise UserError(f"{folder} holds none of the images of {source}")
    ids = {str(row["id"]) for row in images}
    fixed = {
        "images": images,
        "annotations": [
            row for row in content.get("annotations", []) if str(row["image_id"]) in ids
        ],
        "categories": [
            row | {"name": SPELLINGS.get(str(row["name"]).strip(), row["name"])}
            for row in content.get("categories", [])
        ],
    }
    write_json(target, content | fixed, indent=None)
    print(f"{target}: {len(images)} images; {len(content['images']) - len(images)} are missing")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("annotations", type=Path, help="such as zhiyuan_objv2_val.json")
    parser.add_argument("images", type=Path, help="a folder with the images anywhere below it")
    parser.add_argument("--out", type=Path, help="the folder to write to; by default, the file's")
    args = parser.parse_args(argv)
    target = (args.out or args.annotations.parent) / f"{args.annotations.stem}_fixed.json"
    with one_line_errors():
        fix(args.annotations, args.images, target)


if __name__ == "__main__":
    main()
