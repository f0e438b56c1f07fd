import dataclasses
from pathlib import Path

import numpy as np
import pytest

from ovwsod_jax.data import shards
from ovwsod_jax.data.cache import Store
from ovwsod_jax.data.records import Record
from ovwsod_jax.errors import UserError

RECORDS = [Record(str(i), Path(), (1, 1), str(i)) for i in range(150)]


def computed(root, records, settings=None):
    seen = []

    def compute(missing):
        seen.extend(record.id for record in missing)
        return ({"value": np.array([int(record.digest)])} for record in missing)

    store = Store([root], "things", settings or {}).fill(records, compute)
    assert [store[r]["value"].item() for r in records] == [int(r.digest) for r in records]
    return seen


def test_only_what_changed_is_computed(tmp_path, monkeypatch):
    monkeypatch.setattr("ovwsod_jax.data.cache._SHARD_BYTES", 4000)
    assert len(computed(tmp_path, RECORDS)) == 150
    assert len(list(tmp_path.rglob("*.array_record"))) == 3
    assert computed(tmp_path, RECORDS[::-1]) == []
    assert computed(tmp_path, [dataclasses.replace(RECORDS[7], digest="999"), RECORDS[8]]) == ["7"]
    assert len(computed(tmp_path, RECORDS, {"scale": 2})) == 150


def test_an_interrupted_fill_continues(tmp_path):
    def fail_late(_):
        yield from ({"value": np.array([i])} for i in range(70))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Store([tmp_path], "things", {}).fill(RECORDS, fail_late)
    assert computed(tmp_path, RECORDS) == [str(i) for i in range(70, 150)]


def test_a_damaged_shard_is_named_and_can_be_deleted(tmp_path):
    computed(tmp_path, RECORDS[:3])
    shard = next(tmp_path.rglob("*.array_record"))
    shards._kept_open.cache_clear()
    shard.write_bytes(shard.read_bytes()[:99])
    with pytest.raises(UserError, match=f"{shard.name} is missing or damaged.*delete it"):
        computed(tmp_path, RECORDS[:3])
    shard.unlink()
    assert len(computed(tmp_path, RECORDS[:3])) == 3
