"""Derived data, cached in shards under a key of everything it was made from.

A folder holds one kind of data made with one set of settings. Its shards are safetensors files,
written whole or not at all, with the arrays of each entry under `<entry key>/<name>`. The manifest
lists the settings and the keys in each shard.
"""

import contextlib
import json
import logging
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import safetensors.numpy
from tqdm import tqdm

from ovwsod_jax.errors import UserError
from ovwsod_jax.files import digest, replacing, write_json

Entry = Mapping[str, np.ndarray]
Item = TypeVar("Item")

_SHARD_ENTRIES = 64
_log = logging.getLogger(__name__)


class Store(Generic[Item]):
    """One entry of named arrays per item, such as a record, read from disk on demand.

    `settings` must name all that an entry depends on, other than what `key` reads from its
    item: by default, the bytes of a record's image.
    """

    unit = "images"

    def __init__(
        self,
        root: Path,
        kind: str,
        settings: Mapping[str, Any],
        key: Callable[[Item], Any] = operator.attrgetter("digest"),
    ) -> None:
        self.kind, self.settings, self._key = kind, settings, key
        self.digest = digest([kind, settings])
        self.folder = root / kind / self.digest
        self._manifest = self.folder / "manifest.json"
        listed = {}
        with contextlib.suppress(FileNotFoundError, ValueError):
            listed = json.loads(self._manifest.read_text(encoding="utf-8"))["shards"]
        self._shards: dict[str, list[str]] = {}
        self._index: dict[str, str] = {}
        for path in sorted(self.folder.glob("*.safetensors")):
            # Shards of a run that was killed, or is still going, are not in the manifest yet.
            self._add(path.name, listed.get(path.name) or _keys_in(path))

    def __getitem__(self, item: Item) -> dict[str, np.ndarray]:
        key = self.key(item)
        path = self.folder / self._index[key]
        try:
            with safetensors.safe_open(path, framework="np") as shard:
                names = [name for name in shard.offset_keys() if name.startswith(f"{key}/")]
                return {name.partition("/")[2]: shard.get_tensor(name) for name in names}
        except safetensors.SafetensorError as error:
            raise UserError(f"{path} is damaged; delete it and it will be made again") from error

    def key(self, item: Item) -> str:
        return digest(self._key(item))

    def fill(
        self, items: Sequence[Item], compute: Callable[[list[Item]], Iterable[Entry]]
    ) -> "Store[Item]":
        """Computes the entries that are missing, if any. `compute` yields them in order."""
        keyed = {self.key(item): item for item in items}
        missing = {key: item for key, item in keyed.items() if key not in self._index}
        if not missing:
            _log.info("%s: all %d %s are cached", self.kind, len(keyed), self.unit)
            return self
        entries = zip(missing, compute(list(missing.values())), strict=True)
        done = len(keyed) - len(missing)
        pending: dict[str, Entry] = {}
        try:
            for key, entry in tqdm(
                entries, self.kind, len(keyed), initial=done, unit=f" {self.unit}", mininterval=1
            ):
                pending[key] = entry
                if len(pending) == _SHARD_ENTRIES:
                    self._write(pending)
                    pending = {}
        finally:
            if pending:
                self._write(pending)
            write_json(self._manifest, {"settings": self.settings, "shards": self._shards}, None)
        return self

    def _write(self, entries: dict[str, Entry]) -> None:
        name = f"{digest(list(entries))}.safetensors"
        arrays = {
            f"{key}/{field}": np.ascontiguousarray(array)
            for key, entry in entries.items()
            for field, array in entry.items()
        }
        with replacing(self.folder / name) as temporary:
            temporary.write_bytes(safetensors.numpy.save(arrays))
        self._add(name, list(entries))

    def _add(self, shard: str, keys: list[str]) -> None:
        self._shards[shard] = keys
        self._index.update(dict.fromkeys(keys, shard))


def _keys_in(path: Path) -> list[str]:
    try:
        with safetensors.safe_open(path, framework="np") as shard:
            return list(dict.fromkeys(name.partition("/")[0] for name in shard.offset_keys()))
    except safetensors.SafetensorError:
        return []
