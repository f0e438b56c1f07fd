"""Looking at every image of a data set before it is used, and leaving out the bad ones."""

import itertools
import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from ovwsod_jax.data.cache import Entry, Store
from ovwsod_jax.data.images import Size, read_size, verify
from ovwsod_jax.data.parallel import map_on_hosts, prefetch
from ovwsod_jax.data.records import Dataset, Record
from ovwsod_jax.errors import UserError
from ovwsod_jax.files import file_digest

_MOST_BAD_SHARE, _NAMED = 0.1, 20
_log = logging.getLogger(__name__)


def opened(dataset: Dataset, cache: Path) -> Dataset:
    """Gives listed records their size and digest. The bytes of an image are decoded only once."""
    records = list(dataset.records)
    rows = [i for i, record in enumerate(records) if not record.digest]
    if not rows:
        return dataset
    problems: dict[int, str] = {}
    for i, seen in zip(rows, map_on_hosts(lambda i: _look(records[i]), rows), strict=True):
        if isinstance(seen, str):
            problems[i] = seen
        else:
            records[i] = replace(records[i], size=seen[0], digest=seen[1])
    _limit(dataset, problems)

    rows = [i for i in rows if i not in problems]
    store = Store[Record]([cache], "decoded", {"version": 1})
    store.fill([records[i] for i in rows], lambda missing: prefetch(_decode, missing), quiet=True)
    for i in rows:
        if cause := store[records[i]]["cause"].tobytes().decode():
            problems[i] = f"cannot read the image {records[i].file}: {cause}"
    _limit(dataset, problems)

    skipped = tuple(problems[i] for i in sorted(problems))
    if skipped:
        counts = len(skipped), len(records), dataset.source
        _log.warning("skipping %d of the %d images of %s:", *counts)
        for problem in skipped[:_NAMED]:
            _log.warning("  %s", problem)
        if len(skipped) > _NAMED:
            _log.warning("  and more, which report.html lists")
    good, federation = [i not in problems for i in range(len(records))], dataset.federation
    if federation:
        absent, partial = (list(itertools.compress(each, good)) for each in federation[2:])
        federation = federation._replace(absent=absent, partial=partial)
    kept = tuple(itertools.compress(records, good))
    return replace(dataset, records=kept, federation=federation, skipped=skipped)


def _look(record: Record) -> tuple[Size, str] | str:
    try:
        return read_size(record.path), file_digest(record.path)
    except UserError as error:
        return str(error)


def _decode(record: Record) -> Entry:
    cause = ""
    try:
        verify(record.path)
    except UserError as error:
        # The disk's failure says nothing about these bytes, so it must not be remembered.
        if getattr(error.__cause__, "errno", None):
            raise
        cause = str(error).rpartition(f"{record.path}: ")[2]
    return {"cause": np.frombuffer(cause.encode(), np.uint8)}


def _limit(dataset: Dataset, problems: dict[int, str]) -> None:
    if len(problems) > _MOST_BAD_SHARE * len(dataset.records):
        raise UserError(
            f"{len(problems)} of the {len(dataset.records)} images of {dataset.source} are missing "
            f"or unreadable, which is over {_MOST_BAD_SHARE:.0%}; first, {problems[min(problems)]}"
        )
