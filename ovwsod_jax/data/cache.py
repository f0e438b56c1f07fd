"""Derived data, cached in shards under a key of everything it was made from.

A folder holds one kind of data made with one set of settings. Its shards are ArrayRecord files: a
record of safetensors for each entry, and a last one that lists their keys. The manifest repeats
those lists, so that they are read at one go.
"""

import contextlib
import json
import logging
import operator
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from ml_collections import ConfigDict
from tqdm import tqdm

from ovwsod_jax import hosts
from ovwsod_jax.data import shards
from ovwsod_jax.errors import UserError
from ovwsod_jax.files import as_path, digest, listed, write_json

Entry = Mapping[str, np.ndarray]
# Folders of derived data. What is new goes into the first.
Roots = Sequence[Path]

# The folder beside packed data sets that holds their derived data.
PACKED = "derived"
_SHARD_BYTES, _SHARD_SECONDS = 32 << 20, 60
_MANIFEST = "manifest.json"
_log = logging.getLogger(__name__)
_watchers: list[Callable[["Store", Sequence[Any]], None]] = []


def roots(data: ConfigDict) -> Roots:
    """The cache of `config.data`, and the derived data that its packed sets bring."""
    sources = (data.get(name, "") for name in ("train", "captions", "eval"))
    packed = (as_path(each).parent / PACKED for each in sources if each.endswith(shards.SUFFIX))
    return list(dict.fromkeys([as_path(data.cache), *packed]))


@contextlib.contextmanager
def copying(root: Path) -> Iterator[None]:
    """Every entry that a store is asked to hold meanwhile is also put below `root`."""
    _watchers.append(lambda store, items: store.copy(items, root))
    try:
        yield
    finally:
        _watchers.pop()


class Store[Item]:
    """One entry of named arrays per item, such as a record, read on demand.

    `settings` must name all that an entry depends on, other than what `key` reads from its
    item: by default, the bytes of a record's image.
    """

    unit = "images"

    def __init__(
        self,
        roots: Roots,
        kind: str,
        settings: Mapping[str, Any],
        key: Callable[[Item], Any] = operator.attrgetter("digest"),
    ) -> None:
        self.kind, self.settings, self._key = kind, settings, key
        self.digest = digest([kind, settings])
        self._folders = [root / kind / self.digest for root in roots]
        self._shards: dict[Path, list[str]] = {}
        self._index: dict[str, tuple[str, int]] = {}
        self._scan()

    def __getitem__(self, item: Item) -> dict[str, np.ndarray]:
        return safetensors.numpy.load(self._read(self.key(item)))

    def __contains__(self, item: Item) -> bool:
        return self.key(item) in self._index

    def key(self, item: Item) -> str:
        return digest(self._key(item))

    def fill(
        self,
        items: Sequence[Item],
        compute: Callable[[list[Item]], Iterable[Entry]],
        quiet: bool = False,
    ) -> Store[Item]:
        """Computes the entries that are missing, if any. `compute` yields them in order.

        Every process must call this. Each computes a share, which may be empty. A `quiet`
        store is housekeeping: it is not logged, and not packed.
        """
        keyed = {self.key(item): item for item in items}

        def make(parts: int) -> bool:
            missing = [key for key in keyed if key not in self._index]
            if not any(hosts.each(lambda: bool(missing))):
                return False
            own = [key for key in missing if int(key, 16) % parts == hosts.index() % parts]
            entries = zip(own, map(_encode, compute([keyed[key] for key in own])), strict=True)
            options = dict(unit=f" {self.unit}", mininterval=1, delay=1, disable=hosts.index() > 0)
            hosts.each(lambda: self._write(tqdm(entries, self.kind, len(own), **options)))
            self._scan()
            hosts.first(self._write_manifest)
            return True

        if not make(hosts.count()):
            level = logging.DEBUG if quiet else logging.INFO
            _log.log(level, "%s: all %d %s are cached", self.kind, len(keyed), self.unit)
        elif hosts.count() > 1 and make(1):
            _log.warning("each host made all the %s, since data.cache is not shared", self.kind)
        for watcher in () if quiet else _watchers:
            watcher(self, items)
        return self

    def copy(self, items: Sequence[Item], root: Path) -> None:
        other = Store([root], self.kind, self.settings, self._key)
        keys = (key for key in dict.fromkeys(map(self.key, items)) if key not in other._index)
        other._write((key, self._read(key)) for key in keys)
        other._write_manifest()

    def _read(self, key: str) -> bytes:
        try:
            return shards.read(*self._index[key])
        except UserError as error:
            raise UserError(f"{error}; delete it and it will be made again") from error

    def _write(self, entries: Iterable[tuple[str, bytes]]) -> None:
        """Keeps what was made before any failure. A kill loses at most a minute's work."""
        pending: dict[str, bytes] = {}
        size, since = 0, time.monotonic()
        try:
            for key, data in entries:
                pending[key], size = data, size + len(data)
                if size > _SHARD_BYTES or time.monotonic() > since + _SHARD_SECONDS:
                    full, pending, size, since = pending, {}, 0, time.monotonic()
                    self._write_shard(full)
        finally:
            if pending:
                self._write_shard(pending)

    def _write_shard(self, entries: dict[str, bytes]) -> None:
        path = self._folders[0] / f"{digest(list(entries))}{shards.SUFFIX}"
        with shards.writing(path) as append:
            for data in (*entries.values(), json.dumps(list(entries)).encode()):
                append(data)
        self._add(path, list(entries))

    def _write_manifest(self) -> None:
        own = {
            path.name: keys
            for path, keys in self._shards.items()
            if path.parent == self._folders[0]
        }
        write_json(self._folders[0] / _MANIFEST, {"settings": self.settings, "shards": own}, None)

    def _scan(self) -> None:
        for folder in self._folders:
            new = [p for p in listed(folder) if p.suffix == shards.SUFFIX and p not in self._shards]
            known: dict[str, list[str]] = {}
            with contextlib.suppress(FileNotFoundError, ValueError):
                known = json.loads((folder / _MANIFEST).read_bytes())["shards"] if new else {}
            for path in new:
                # Shards of a run that was killed, or is still going, are not in the manifest yet.
                self._add(path, known.get(path.name) or _keys_in(str(path)))

    def _add(self, shard: Path, keys: list[str]) -> None:
        self._shards[shard], name = keys, str(shard)
        self._index.update((key, (name, position)) for position, key in enumerate(keys))


def _encode(entry: Entry) -> bytes:
    return safetensors.numpy.save({k: np.ascontiguousarray(array) for k, array in entry.items()})


def _keys_in(path: str) -> list[str]:
    try:
        return json.loads(shards.read(path, -1))
    except UserError:
        return []
