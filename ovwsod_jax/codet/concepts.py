"""The concepts of a set of captions, and each image's mentions of them."""

import collections
import dataclasses
import json
import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from ovwsod_jax.codet.nouns import NounFinder
from ovwsod_jax.codet.wordnet import WordNet
from ovwsod_jax.codet.words import NameFinder
from ovwsod_jax.data.cache import Entry, Roots, Store
from ovwsod_jax.data.records import Dataset, Record, distinct_names, read_text
from ovwsod_jax.errors import UserError
from ovwsod_jax.files import as_path

_CHUNK = 1000
_log = logging.getLogger(__name__)


def listed(settings: ConfigDict) -> list[str]:
    """The user's own concepts, if any."""
    if not settings.file:
        return distinct_names(settings.names)
    if not (names := distinct_names(read_text(as_path(settings.file)).splitlines())):
        raise UserError(f"{settings.file} is empty; it should have one concept on each line")
    return names


def index(dataset: Dataset, settings: ConfigDict, cache: Roots) -> Dataset:
    """The images that mention a concept, tagged with their concepts, which are the `categories`."""
    records = [record for record in dataset.records if record.captions]
    if not records:
        raise UserError(f"no image of {dataset.source} has a caption")
    names: Sequence[str] = listed(settings)
    if names:
        mentions, lacking = _find(NameFinder(names), records), "a listed concept"
    elif any(record.mentions for record in records):
        names, mentions, lacking = dataset.categories, [r.mentions for r in records], ""
    else:
        mentions = _nouns(records, settings.wordnet_folder, cache)
        counts = collections.Counter(name for own in mentions for name in own)
        names = sorted(name for name, count in counts.items() if count >= settings.min_mentions)
        lacking = f"a thing that is named {settings.min_mentions} times (concepts.min_mentions)"

    known, tagged = set(names), []
    for record, found in zip(records, mentions, strict=True):
        if own := found if known.issuperset(found) else tuple(n for n in found if n in known):
            tagged.append(dataclasses.replace(record, tags=tuple(sorted(set(own))), mentions=own))
    if not tagged:
        raise UserError(f"no caption of {dataset.source} mentions {lacking}")
    _report(names, tagged, len(dataset.records))
    return Dataset(dataset.source, tuple(tagged), categories=tuple(names), skipped=dataset.skipped)


def _find(finder: Callable[[str], Iterable[str]], records: list[Record]) -> list[tuple[str, ...]]:
    each = tqdm(records, "concepts", unit=" images", delay=5, mininterval=5)
    return [tuple(sys.intern(name) for text in r.captions for name in finder(text)) for r in each]


def _nouns(records: list[Record], wordnet_folder: str, cache: Roots) -> list[tuple[str, ...]]:
    def compute(missing: list[list[Record]]) -> Iterator[Entry]:
        finder = NounFinder(WordNet(wordnet_folder))
        for chunk in missing:
            found = [[name for text in r.captions for name in finder(text)] for r in chunk]
            yield {"json": np.frombuffer(json.dumps(found).encode(), np.uint8)}

    chunks = [records[start : start + _CHUNK] for start in range(0, len(records), _CHUNK)]
    settings = {"version": 1, "wordnet": wordnet_folder}
    store = Store[list[Record]](cache, "concepts", settings, lambda c: [r.captions for r in c])
    store.unit = "batches of images"
    store.fill(chunks, compute)
    lists = (own for chunk in chunks for own in json.loads(store[chunk]["json"].tobytes()))
    mentions = [tuple(map(sys.intern, own)) for own in lists]
    # "Surf board" and "surfboard" are one concept, under its commonest spelling.
    counts = collections.Counter(name for own in mentions for name in own)
    spelling = {name.replace(" ", ""): name for name, _ in reversed(counts.most_common())}
    for i, own in enumerate(mentions):
        mentions[i] = tuple(spelling[name.replace(" ", "")] for name in own)
    return mentions


def _report(names: Sequence[str], tagged: list[Record], total: int) -> None:
    counts = collections.Counter(name for record in tagged for name in record.mentions)
    _log.info("captions: %d of %d images mention %d concepts", len(tagged), total, len(counts))
    _log.info("concepts: %s", ", ".join(f"{name} ({n})" for name, n in counts.most_common()))
    if unused := [name for name in names if name not in counts]:
        _log.warning("no caption mentions: %s", ", ".join(unused))
