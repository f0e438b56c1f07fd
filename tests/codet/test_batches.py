import collections

import jax
import numpy as np
import pytest

from ovwsod_jax import settings
from ovwsod_jax.codet import groups
from ovwsod_jax.data.records import Record
from ovwsod_jax.engine import method as methods
from ovwsod_jax.ops.sampling import sample
from tests.support import assert_trees_close


def test_draws_follow_the_chances():
    sizes = [(1, 2)] * 7 + [(2, 1)] * 3
    records = [Record(str(i), None, size, "", ("ab"[i % 4 > 0],)) for i, size in enumerate(sizes)]
    pools, rng, seen = groups.Groups(records, lambda r: r.tags), np.random.default_rng(0), []
    for _ in range(2000):
        drawn = pools.draw(rng, rng.random(), 4, 2)
        assert len({r.wide for r in drawn}) == 1 and drawn[0].tags == drawn[1].tags
        seen += [record.id for record in drawn]
    # Each class is as likely as the other, and so is each image within its class.
    counts = collections.Counter(seen)
    expected = [1 / 14 if i % 4 else 1 / 6 for i in range(10)]
    np.testing.assert_allclose([counts[str(i)] / len(seen) for i in range(10)], expected, atol=0.02)


@pytest.mark.parametrize(("positives", "negatives"), [(10, 30), (2, 30), (10, 3), (0, 0)])
def test_a_balanced_sample(positives, negatives):
    kind = np.random.default_rng(0).permutation(50)
    positive, negative = kind < positives, kind >= 50 - negatives
    drawn = jax.device_get(sample(jax.random.key(0), positive, negative, 16, 4))
    taken = min(positives, 4)
    assert len(set(drawn.chosen[drawn.valid])) == min(16, taken + negatives)
    assert positive[drawn.chosen[drawn.positive]].sum() == drawn.positive.sum() == taken
    assert negative[drawn.chosen[drawn.valid & ~drawn.positive]].all()


def test_batches(tiny_codet):
    config = settings.load("codet_quickstart", tiny_codet | {"train.object_slots": "2"})
    training = methods.read(config)
    method = methods.create(config, training.classes)
    for split, dataset in training.splits.items():
        method.prepare(dataset, split)
    batches = method.batches()
    assert batches(4).captioned is None
    whole = batches(5)
    halves = jax.tree.map(lambda *each: np.concatenate(each), batches(5, 0, 2), batches(5, 1, 2))
    assert_trees_close(halves, whole, 0)
    concept = whole.captioned.concept
    assert len(concept) == 8 and (concept[::2] == concept[1::2]).all()
    assert whole.captioned.counted.all()
    truths = [batches(step).boxed.truth for step in range(10)]
    labels = {training.classes[i] for truth in truths for i in truth.labels[truth.valid]}
    assert labels == {"ball", "flower", "tile"}
    assert sum(truth.dropped.sum() for truth in truths) > 0
