import itertools

import jax
import numpy as np
import pytest
from scipy import ndimage

from ovwsod_jax.dance.mining import top_group
from ovwsod_jax.ops import components


def test_the_top_group_is_that_of_the_best_split():
    rng, run = np.random.default_rng(0), jax.jit(top_group)
    for count in rng.integers(3, 30, 40):
        scores = np.sort(rng.random(count) ** 4 * 1e-6)[::-1]
        cuts = itertools.combinations(range(1, count), 2)
        best = min(cuts, key=lambda cut: sum(len(x) * x.var() for x in np.split(scores, cut)))
        assert run(np.pad(scores, (0, 30 - count), constant_values=-1), count) == best[0]
    assert run(np.linspace(1, 0, 30), 2) == 1


@pytest.mark.parametrize("density", [0, 0.1, 0.35, 0.5, 1])
def test_components_are_those_of_scipy(density):
    mask = np.random.default_rng(0).random((23, 31)) < density
    spans = ndimage.find_objects(ndimage.label(mask, np.ones((3, 3)))[0])
    boxes, valid, more = jax.jit(components.boxes, static_argnums=1)(mask, 16)
    assert boxes[valid].tolist() == [[x.start, y.start, x.stop, y.stop] for y, x in spans[:16]]
    assert more == (len(spans) > 16)
