from collections import Counter
from pathlib import Path

import numpy as np

from ovwsod_jax.data.canvases import Canvases
from ovwsod_jax.data.order import Order
from ovwsod_jax.data.records import Record

RECORDS = [Record(str(i), Path(), (9, 5) if i < 7 else (5, 9), "") for i in range(23)]


def test_every_image_is_seen_equally_often_in_batches_of_one_orientation():
    order = Order(RECORDS, 4, seed=1)
    batches = [order[step] for step in range(46)]
    assert all(len({record.size for record in batch}) == 1 for batch in batches)
    assert Counter(record for batch in batches for record in batch) == dict.fromkeys(RECORDS, 8)
    assert Order(RECORDS, 4, seed=1)[45] == batches[45] != Order(RECORDS, 4, seed=2)[45]


def test_a_few_canvases_hold_every_need_with_little_waste():
    short = np.random.default_rng(0).integers(480, 1153, 500)
    needs = np.stack([short, short * 4 // 3], axis=1)
    needs[::4] = needs[::4, ::-1].copy()
    canvases = Canvases(needs, (16, 16), lambda shapes: shapes.prod(axis=1), 16, 0)
    fitted = np.array([canvases.fit(need) for need in needs])
    assert len(canvases.shapes) == 16 and (fitted >= needs).all()
    assert needs.prod(axis=1).sum() / fitted.prod(axis=1).sum() > 0.88
