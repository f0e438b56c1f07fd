"""Makes the OV-LVIS training set: LVIS without the objects of its rare classes.

    python -m data_prep.split_ovlvis datasets/lvis/lvis_v1_train.json

It writes <train>_norare.json, which still lists every image and category.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from data_prep.common import keep_objects, one_line_errors
from ovwsod_jax.data import coco
from ovwsod_jax.errors import UserError


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("train", type=Path, help="such as lvis_v1_train.json")
    parser.add_argument("--out", type=Path, help="the folder to write to; by default, its own")
    args = parser.parse_args(argv)
    with one_line_errors():
        content = coco.read_json(args.train)
        if not coco.parse(content, args.train)[1] or not all(
            "frequency" in row for row in content["categories"]
        ):
            raise UserError(f"{args.train} is not an LVIS file: its categories have no frequency")
        kept = [row for row in content["categories"] if row["frequency"] != "r"]
        target = (args.out or args.train.parent) / f"{args.train.stem}_norare.json"
        keep_objects(content, kept, args.train, target, drop_images=False)


if __name__ == "__main__":
    main()
