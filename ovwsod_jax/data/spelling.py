"""One spelling for names that differ only in case."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ovwsod_jax.data.records import Dataset, Federation, Objects, Record


def respelled(dataset: Dataset, preferred: Sequence[str] = ()) -> Dataset:
    """A `preferred` spelling wins, or else the most lower-case, in any order of images."""
    names = {*dataset.categories, *(tag for record in dataset.records for tag in record.tags)}
    chosen = {name.casefold(): name for name in (*sorted(names), *preferred)}
    if all(chosen[name.casefold()] == name for name in names):
        return dataset

    def spelt(texts: Iterable[str]) -> tuple[str, ...]:
        return tuple(chosen.get(text.casefold(), text) for text in texts)

    def objects(record: Record) -> Objects:
        assert dataset.read_objects
        found = dataset.read_objects(record)
        return found._replace(names=spelt(found.names))

    if federation := dataset.federation:
        frequency, images, absent, partial = federation
        federation = Federation(
            dict(zip(spelt(frequency), frequency.values(), strict=True)),
            dict(zip(spelt(images), images.values(), strict=True)),
            list(map(spelt, absent)),
            list(map(spelt, partial)),
        )
    records = (
        replace(r, tags=tuple(sorted(set(spelt(r.tags)))), mentions=spelt(r.mentions))
        for r in dataset.records
    )
    return replace(
        dataset,
        records=tuple(records),
        read_objects=objects if dataset.read_objects else None,
        categories=tuple(dict.fromkeys(spelt(dataset.categories))),
        federation=federation,
    )
