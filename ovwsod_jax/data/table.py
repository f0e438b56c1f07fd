"""Tables of images with tags or captions, as spreadsheets and scripts save them."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ovwsod_jax.data.records import Dataset, Record, read_text, tidy
from ovwsod_jax.errors import UserError

SUFFIXES = (".csv", ".tsv", ".jsonl")
_HEADER_WITHIN = 20
_CAPTIONS = ("caption", "captions")

# A line number, an image path as written, the text of its tags, and its captions.
_Row = tuple[int, str, str, list[str]]


def read_table(path: Path) -> Dataset:
    """Image paths are relative to the table. An image may have several rows."""
    rows = _json_rows(path) if path.suffix.lower() == ".jsonl" else _delimited_rows(path)
    images: dict[Path, set[str]] = {}
    spellings: dict[str, str] = {}
    captions: dict[Path, list[str]] = {}
    for line, name, text, texts in rows:
        tags = _tags(text)
        if not name.strip():
            if tags or any(map(tidy, texts)):
                what = "are tags" if tags else "is a caption"
                raise UserError(f"{path}, line {line}: there {what} but no image")
            continue
        image = path.parent / name.strip().replace("\\", "/")
        if not image.is_file():
            raise UserError(f"{path}, line {line}: there is no image {image}")
        captions.setdefault(image, []).extend(texts)
        keys = images.setdefault(image, set())
        for tag in tags:
            key = tag.casefold()
            keys.add(key)
            # Of several spellings the most lower-case wins, whatever the order of the rows.
            spellings[key] = max(tag, spellings.get(key, tag))
    records = [
        Record.of(image.stem, image, (spellings[key] for key in keys), captions[image])
        for image, keys in images.items()
    ]
    return Dataset(path, tuple(records))


def _tags(text: str) -> list[str]:
    parts = re.split(r"[,;|\n]", text)
    # Brackets and quotes around a tag are those of a list, as pandas writes one in a cell.
    if re.fullmatch(r"\s*\[.*\]\s*", text, re.DOTALL):
        parts = [part.strip().strip("[]").strip("'\"") for part in parts]
    return [tag for tag in map(tidy, parts) if tag]


def _delimited_rows(path: Path) -> Iterator[_Row]:
    text = read_text(path)
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            for cells in itertools.islice(reader, _HEADER_WITHIN):
                header = [cell.strip().lower() for cell in cells]
                if "image" in header and {"tags", *_CAPTIONS} & set(header):
                    break
            else:
                continue
            if header.count("image") > 1:
                raise UserError(f"{path}, line {reader.line_num}: two columns are named image")
            for cells in reader:
                if [cell.strip().lower() for cell in cells] != header:
                    yield _row(path, reader.line_num, header, cells, delimiter)
            return
        except csv.Error as error:
            raise UserError(f"{path}, line {reader.line_num}: {error}") from error
    raise UserError(f"{path} has no header row with the columns image and tags, or caption")


def _row(path: Path, line: int, header: list[str], cells: list[str], delimiter: str) -> _Row:
    named = max(i for i, name in enumerate(header) if name) + 1
    cells = cells + [""] * (named - len(cells))
    if extra := [cell for cell in cells[named:] if cell.strip()]:
        # Only the last column may run over, and not while tags before it could have done so.
        if header[named - 1] not in (["tags"] if "tags" in header else _CAPTIONS):
            raise UserError(f"{path}, line {line}: more cells than columns; put the text in quotes")
        joint = "," if header[named - 1] == "tags" else f"{delimiter} "
        cells[named - 1] = joint.join([cells[named - 1], *extra])
    tags, captions = (
        [cell for name, cell in zip(header, cells, strict=False) if name in names]
        for names in (["tags"], _CAPTIONS)
    )
    if any(re.search(r"\n.*\.(jpe?g|png|webp)\b", cell, re.IGNORECASE) for cell in tags + captions):
        raise UserError(f"{path}, line {line}: a quote opened above this line is not closed")
    return line, cells[header.index("image")], ",".join(tags), captions


def _json_rows(path: Path) -> Iterator[_Row]:
    def texts(value: Any) -> list[str]:
        return [str.strip(text) for text in ([value] if isinstance(value, str) else value or [])]

    for line, text in enumerate(read_text(path).split("\n"), 1):
        if not text.strip():
            continue
        try:
            row = {key.strip().lower(): value for key, value in json.loads(text).items()}
            captions = [texts(row[name]) for name in _CAPTIONS if name in row]
            tags = texts(row.get("tags") if captions else row["tags"])
            yield line, row["image"].strip(), ",".join(tags), [*itertools.chain(*captions)]
        except (ValueError, KeyError, AttributeError, TypeError, RecursionError) as error:
            expected = '{"image": "a.jpg", "tags": ["cat", "dog"]}, or with a "caption"'
            raise UserError(f"{path}, line {line}: expected an object like {expected}") from error
