"""Makes the OV-COCO split from COCO's instance files: 48 base classes and 17 novel ones.

    python -m data_prep.split_ovcoco datasets/coco/annotations/instances_{train,val}2017.json

It writes <train>_base.json with the base objects, and <val>_base_novel.json with both kinds. Each
keeps the images that have such an object, and lists all 80 categories.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from data_prep.common import keep_objects, one_line_errors
from ovwsod_jax.data import coco
from ovwsod_jax.data.class_names import OVCOCO_BASE, OVCOCO_NOVEL
from ovwsod_jax.errors import UserError


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("train", type=Path, help="such as instances_train2017.json")
    parser.add_argument("val", type=Path, help="such as instances_val2017.json")
    parser.add_argument("--out", type=Path, help="the folder to write to; by default, theirs")
    args = parser.parse_args(argv)
    both = OVCOCO_BASE + OVCOCO_NOVEL
    with one_line_errors():
        for source, names, ending in (
            (args.train, OVCOCO_BASE, "base"),
            (args.val, both, "base_novel"),
        ):
            content = coco.read_json(source)
            if lacking := sorted(set(both) - set(coco.parse(content, source)[1])):
                raise UserError(
                    f"{source} is not one of COCO's instance files: it has no {lacking[0]}"
                )
            kept = [row for row in content["categories"] if row["name"] in names]
            target = (args.out or source.parent) / f"{source.stem}_{ending}.json"
            keep_objects(content, kept, source, target, drop_images=True)


if __name__ == "__main__":
    main()
