"""Tables of images and tags, as spreadsheets and scripts save them."""

import csv
import io
import itertools
import json
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from ovwsod_jax.data.records import Dataset, Record, read_text
from ovwsod_jax.errors import UserError

SUFFIXES = (".csv", ".tsv", ".jsonl")
_HEADER_WITHIN = 20

# A line number, an image path as written, and the text of its tags.
_Row = tuple[int, str, str]


def read_table(path: Path) -> Dataset:
    """Image paths are relative to the table. An image may have several rows."""
    rows = _json_rows(path) if path.suffix.lower() == ".jsonl" else _delimited_rows(path)
    images: dict[Path, set[str]] = {}
    spellings: dict[str, str] = {}
    for line, name, text in rows:
        tags = _tags(text)
        if not name.strip():
            if tags:
                raise UserError(f"{path}, line {line}: there are tags but no image")
            continue
        image = path.parent / name.strip().replace("\\", "/")
        if not image.is_file():
            raise UserError(f"{path}, line {line}: there is no image {image}")
        keys = images.setdefault(image, set())
        for tag in tags:
            key = tag.casefold()
            keys.add(key)
            # Of several spellings the most lower-case wins, whatever the order of the rows.
            spellings[key] = max(tag, spellings.get(key, tag))
    records = [Record.of(i.stem, i, (spellings[key] for key in keys)) for i, keys in images.items()]
    return Dataset(path, tuple(records))


def _tags(text: str) -> list[str]:
    parts = re.split(r"[,;|\n]", unicodedata.normalize("NFC", text.replace("\0", "")))
    # Brackets and quotes around a tag are those of a list, as pandas writes one in a cell.
    if re.fullmatch(r"\s*\[.*\]\s*", text, re.DOTALL):
        parts = [part.strip().strip("[]").strip("'\"") for part in parts]
    return [" ".join(part.split()) for part in parts if part.strip()]


def _delimited_rows(path: Path) -> Iterator[_Row]:
    text = read_text(path)
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            for cells in itertools.islice(reader, _HEADER_WITHIN):
                header = [cell.strip().lower() for cell in cells]
                if "image" in header and "tags" in header:
                    break
            else:
                continue
            if header.count("image") > 1:
                raise UserError(f"{path}, line {reader.line_num}: two columns are named image")
            for cells in reader:
                if [cell.strip().lower() for cell in cells] != header:
                    yield _row(path, reader.line_num, header, cells)
            return
        except csv.Error as error:
            raise UserError(f"{path}, line {reader.line_num}: {error}") from error
    raise UserError(f"{path} has no header row with the columns image and tags")


def _row(path: Path, line: int, header: list[str], cells: list[str]) -> _Row:
    named = max(i for i, name in enumerate(header) if name) + 1
    cells = cells + [""] * (named - len(cells))
    extra = [cell for cell in cells[named:] if cell.strip()]
    if extra and header[named - 1] != "tags":
        raise UserError(f"{path}, line {line}: more cells than columns; put the tags in quotes")
    tags = [cell for name, cell in zip(header, cells, strict=False) if name == "tags"]
    if any(re.search(r"\n.*\.(jpe?g|png|webp)\b", cell, re.IGNORECASE) for cell in tags):
        raise UserError(f"{path}, line {line}: a quote opened above this line is not closed")
    return line, cells[header.index("image")], ",".join(tags + extra)


def _json_rows(path: Path) -> Iterator[_Row]:
    for line, text in enumerate(read_text(path).split("\n"), 1):
        if not text.strip():
            continue
        try:
            row = {key.strip().lower(): value for key, value in json.loads(text).items()}
            tags = row["tags"] or []
            yield line, row["image"].strip(), tags if isinstance(tags, str) else ",".join(tags)
        except (ValueError, KeyError, AttributeError, TypeError, RecursionError) as error:
            expected = '{"image": "a.jpg", "tags": ["cat", "dog"]}'
            raise UserError(f"{path}, line {line}: expected an object like {expected}") from error
