"""The concepts of a set of captions, and each image's mentions of them."""

import collections
import contextlib
import dataclasses
import json
import logging
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from ml_collections import ConfigDict
from tqdm import tqdm

from ovwsod_jax.codet.nouns import NounFinder
from ovwsod_jax.codet.wordnet import WordNet
from ovwsod_jax.codet.words import NameFinder
from ovwsod_jax.data.records import Dataset, Record, distinct_names, read_text
from ovwsod_jax.errors import UserError
from ovwsod_jax.files import digest, digest_each, replacing

_log = logging.getLogger(__name__)


def listed(settings: ConfigDict) -> list[str]:
    """The user's own concepts, if any."""
    if not settings.file:
        return distinct_names(settings.names)
    if not (names := distinct_names(read_text(Path(settings.file)).splitlines())):
        raise UserError(f"{settings.file} is empty; it should have one concept on each line")
    return names


def index(dataset: Dataset, settings: ConfigDict, cache: Path) -> Dataset:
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
    return Dataset(dataset.source, tuple(tagged), categories=tuple(names))


def _find(finder: Callable[[str], Iterable[str]], records: list[Record]) -> list[tuple[str, ...]]:
    each = tqdm(records, "concepts", unit=" images", delay=5, mininterval=5)
    return [tuple(sys.intern(name) for text in r.captions for name in finder(text)) for r in each]


def _nouns(records: list[Record], wordnet_folder: str, cache: Path) -> list[tuple[str, ...]]:
    key = digest([wordnet_folder, digest_each(record.captions for record in records)])
    path = cache / "concepts" / f"{key}.jsonl"
    with contextlib.suppress(FileNotFoundError, ValueError), path.open() as file:
        if len(mentions := [tuple(map(sys.intern, json.loads(line))) for line in file]) == len(
            records
        ):
            return mentions
    mentions = _find(NounFinder(WordNet(wordnet_folder)), records)
    # "Surf board" and "surfboard" are one concept, under its commonest spelling.
    counts = collections.Counter(name for own in mentions for name in own)
    spelling = {name.replace(" ", ""): name for name, _ in reversed(counts.most_common())}
    with replacing(path) as temporary, temporary.open("w") as file:
        for i, own in enumerate(mentions):
            mentions[i] = tuple(spelling[name.replace(" ", "")] for name in own)
            print(json.dumps(mentions[i]), file=file)
    return mentions


def _report(names: Sequence[str], tagged: list[Record], total: int) -> None:
    counts = collections.Counter(name for record in tagged for name in record.mentions)
    _log.info("captions: %d of %d images mention %d concepts", len(tagged), total, len(counts))
    _log.info("concepts: %s", ", ".join(f"{name} ({n})" for name, n in counts.most_common()))
    if unused := [name for name in names if name not in counts]:
        _log.warning("no caption mentions: %s", ", ".join(unused))
