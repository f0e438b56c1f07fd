"""Tables of images with tags or captions, as spreadsheets and scripts save them."""

import csv
import functools
import itertools
import json
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from ovwsod_jax.data.images import Size, read_size
from ovwsod_jax.data.records import Dataset, Record, open_text, tidy
from ovwsod_jax.errors import UserError
from ovwsod_jax.files import BUCKET, as_path, file_digest, is_file

SUFFIXES = (".csv", ".tsv", ".jsonl")
_HEADER_WITHIN = 20
_FORMS: Any = ("NFC", "NFD")
_CAPTIONS = ("caption", "captions")
_FINGERPRINT = re.compile(r"([1-9]\d{0,5}x[1-9]\d{0,5}):([0-9a-f]{24})")

# A line number, an image path as written, the text of its tags, its captions and its fingerprint.
_Row = tuple[int, str, str, list[str], str]


def read_table(path: Path) -> Dataset:
    """Image paths are relative to the table. An image may have several rows."""
    records: dict[str, Record] = {}
    folder = path.parent
    with open_text(path) as file:
        rows = _json_rows if path.suffix.lower() == ".jsonl" else _delimited_rows
        for line, name, text, texts, mark in rows(path, file):
            tags, captions = _tags(text) if text else [], tuple(filter(None, map(tidy, texts)))
            if not name.strip():
                if tags or captions:
                    what = "are tags" if tags else "is a caption"
                    raise UserError(f"{path}, line {line}: there {what} but no image")
                continue
            image = _image(folder, name.strip().replace("\\", "/"), mark)
            old = records.get(str(image)) or _record(image, mark)
            both = tuple(sorted({*old.tags, *tags})), old.captions + captions
            records[old.file] = Record(old.id, old.file, old.size, old.digest, *both)
    return Dataset(path, tuple(records.values()))


def fingerprint(image: Path) -> str:
    """What spares a table's reader from opening the image, in a column of that name."""
    return "{}x{}:{}".format(*read_size(image), file_digest(image))


def _image(folder: Path, name: str, mark: str) -> Path:
    if name.startswith(BUCKET):
        return as_path(name)
    if mark or name.isascii():
        return folder / name
    # macOS keeps an accent apart from its letter in file names, and spreadsheets join them.
    forms = (folder / unicodedata.normalize(form, name) for form in _FORMS)
    return next(filter(is_file, (folder / name, *forms)), folder / name)


def _record(image: Path, mark: str) -> Record:
    """With no size or digest, unless `mark` is a fingerprint."""
    if known := _FINGERPRINT.fullmatch(mark):
        return Record(image.stem, str(image), _size(known[1]), known[2])
    return Record.listed(image)


@functools.cache
def _size(text: str) -> Size:
    height, width = map(int, text.split("x"))
    return height, width


def _tags(text: str) -> list[str]:
    parts = re.split(r"[,;|\n]", text)
    # Brackets and quotes around a tag are those of a list, as pandas writes one in a cell.
    if re.fullmatch(r"\s*\[.*\]\s*", text, re.DOTALL):
        parts = [part.strip().strip("[]").strip("'\"") for part in parts]
    return [tag for tag in map(tidy, parts) if tag]


def _delimited_rows(path: Path, file: TextIO) -> Iterator[_Row]:
    for delimiter in ",;\t|":
        file.seek(0)
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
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
    mark = cells[header.index("fingerprint")] if "fingerprint" in header else ""
    return line, cells[header.index("image")], ",".join(tags), captions, mark


def _json_rows(path: Path, file: TextIO) -> Iterator[_Row]:
    def texts(value: Any) -> list[str]:
        return [str.strip(text) for text in ([value] if isinstance(value, str) else value or [])]

    for line, text in enumerate(file, 1):
        if not text.strip():
            continue
        try:
            row = {key.strip().lower(): value for key, value in json.loads(text).items()}
            captions = [texts(row[name]) for name in _CAPTIONS if name in row]
            tags = texts(row.get("tags") if captions else row["tags"])
            yield (
                line,
                row["image"].strip(),
                ",".join(tags),
                [*itertools.chain(*captions)],
                str(row.get("fingerprint") or ""),
            )
        except (ValueError, KeyError, AttributeError, TypeError, RecursionError) as error:
            expected = '{"image": "a.jpg", "tags": ["cat", "dog"]}, or with a "caption"'
            raise UserError(f"{path}, line {line}: expected an object like {expected}") from error
