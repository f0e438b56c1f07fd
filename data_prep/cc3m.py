"""Makes a table of captions from CC3M's TSV file and those of its images that you have.

    python -m data_prep.cc3m datasets/cc3m/Train_GCC-training.tsv datasets/cc3m/images

An image is named by its caption's line: 1.jpg for the first, or 000000000.jpg as img2dataset
numbers them. Missing and unreadable ones are skipped and counted. It writes captions.csv.
"""

import argparse
import collections
import csv
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from tqdm import tqdm

from data_prep.common import images_below, one_line_errors, way_to
from ovwsod_jax.data.images import read_image
from ovwsod_jax.data.parallel import prefetch
from ovwsod_jax.data.records import open_text
from ovwsod_jax.data.table import fingerprint
from ovwsod_jax.errors import UserError
from ovwsod_jax.files import replacing

_CHUNK = 10_000


def numbered(folder: Path) -> dict[int, str]:
    """The images by their line, counted from 0."""
    paths: dict[int, str] = {}
    styles = set()
    for stem, path in images_below(folder):
        if stem.isdecimal():
            styles.add(from_zero := len(stem) == 9)
            if stem[0] == "0" and not from_zero:
                raise UserError(f"cannot tell the line of {folder / path}: name the first 1.jpg")
            if (other := paths.setdefault(int(stem) - 1 + from_zero, path)) != path or len(
                styles
            ) > 1:
                raise UserError(f"{folder} numbers its images in two ways, at {other} and {path}")
    return paths


def captions(source: Path) -> Iterator[str]:
    """The first cell of each row. A stray one is refused, since it would shift all later ones."""
    with open_text(source) as file:
        for number, line in enumerate(file, 1):
            # In the published file quotes are part of the text, but a spreadsheet adds its own.
            quoted = '\t"http' in line or '"\t"url' in line
            caption, *rest = next(csv.reader([line], "excel-tab")) if quoted else line.split("\t")
            if any("://" in cell for cell in rest):
                yield caption
            # img2dataset has its users add a header.
            elif line.strip() and (number, caption.strip().lower()) != (1, "caption"):
                raise UserError(f"{source}, line {number}: expected a caption, a tab and a URL")


def convert(source: Path, folder: Path, target: Path) -> None:
    paths, way, counts = numbered(folder), way_to(folder, target), collections.Counter[str]()

    def row(line: tuple[int, str]) -> tuple[str, list[str]]:
        if (path := paths.get(line[0])) is None:
            return "missing", []
        try:
            read_image(folder / path)
            return "kept", [f"{way}/{path}", fingerprint(folder / path), line[1]]
        except UserError:
            return "unreadable", []

    lines = iter(tqdm(enumerate(captions(source)), "images", unit=" lines", mininterval=1))
    with replacing(target) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "fingerprint", "caption"])
        while chunk := list(itertools.islice(lines, _CHUNK)):
            for kind, cells in prefetch(row, chunk):
                counts[kind] += 1
                writer.writerows([cells] if cells else [])
        if not counts["kept"]:
            raise UserError(f"{folder} holds no readable image that is named by a line of {source}")
    skipped = f"{counts['missing']} missing and {counts['unreadable']} unreadable"
    print(f"{target}: {counts['kept']} images; skipped {skipped}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("captions", type=Path, help="such as Train_GCC-training.tsv")
    parser.add_argument("images", type=Path, help="a folder with the images anywhere below it")
    parser.add_argument("--out", type=Path, help="the folder to write to; by default, the file's")
    args = parser.parse_args(argv)
    with one_line_errors():
        convert(args.captions, args.images, (args.out or args.captions.parent) / "captions.csv")


if __name__ == "__main__":
    main()
