"""Packs data sets into ArrayRecord files, with the derived data that a config needs of them.

python -m data_prep.pack --config=dance_voc07 --out=gs://my-bucket/voc07
python -m data_prep.pack tags.csv --out=packed
"""

import argparse
import logging
import shlex
import sys

from data_prep.common import one_line_errors
from ovwsod_jax import cli, commands, settings
from ovwsod_jax.data import cache, packs, shards
from ovwsod_jax.data.sources import read_dataset
from ovwsod_jax.errors import UserError
from ovwsod_jax.files import as_path


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("dataset", nargs="?", help="one data set, to pack without derived data")
    parser.add_argument("--config", help="pack its data sets; --config.a.b=value sets a field")
    parser.add_argument("--out", required=True, type=as_path, help="a folder or a gs:// path")
    rest, overrides = cli.split_overrides(argv)
    args = parser.parse_args(rest)
    if bool(args.dataset) == bool(args.config):
        raise UserError("give either a data set or --config")
    if args.dataset:
        dataset = read_dataset(args.dataset, as_path(settings.defaults().data.cache).expanduser())
        packs.write_pack(dataset, path := args.out / f"{dataset.split}{shards.SUFFIX}")
        print(f"{len(dataset.records)} images are packed as {path}")
        return

    config, flags = settings.load(args.config, overrides), []
    commands.prepare(config)
    # Now that all is made, a second time asks only for what training and evaluation read.
    with cache.copying(args.out / cache.PACKED):
        commands.prepare(config)
    for name in ("train", "captions", "eval"):
        if source := config.data.get(name):
            path = args.out / f"{name}{shards.SUFFIX}"
            packs.write_pack(read_dataset(source, as_path(config.data.cache)), path)
            flags.append(f"--config.data.{name}={path}")
    print(f"train from the pack with {shlex.join(flags)}")


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("ovwsod_jax").setLevel(logging.INFO)
    with one_line_errors():
        main(sys.argv[1:])
