"""Seeded properties of boxes, NMS, pooling, padding and HGPS."""

import functools

import jax
import numpy as np
import pytest
from scipy import ndimage

from ovwsod_jax.dance.hgps import Hgps
from ovwsod_jax.data.proposals import Proposals
from ovwsod_jax.ops import boxes as ops
from ovwsod_jax.ops.host_boxes import iou, mirror
from ovwsod_jax.ops.nms import nms
from ovwsod_jax.ops.roi_align import roi_align
from ovwsod_jax.ops.roi_pool import roi_pool
from tests.support import pad_with_nan, random_boxes

suppress = jax.jit(nms, static_argnums=(3, 4))
POOLS = [jax.jit(functools.partial(pool, stride=4, bins=3)) for pool in (roi_pool, roi_align)]


@pytest.fixture(params=range(8))
def rng(request):
    return np.random.default_rng(request.param)


def test_boxes(rng):
    a, b = random_boxes(rng, 50, 90, 120), random_boxes(rng, 50, 90, 120)
    overlaps = ops.overlap(a, b).iou()
    assert ((overlaps >= 0) & (overlaps <= 1)).all()
    for same in (iou(b, a), iou(mirror(a, 120), mirror(b, 120)), iou(3 * a + 7, 3 * b + 7)):
        np.testing.assert_allclose(same, overlaps, atol=1e-4)
    a[:, 2:] += 5
    np.testing.assert_allclose(ops.decode(a, ops.encode(a, b, (10, 5)), (10, 5)), b, atol=1e-3)


def test_nms_keeps_boxes_apart_and_drops_only_the_beaten(rng):
    boxes, scores, valid = (
        random_boxes(rng, 300, 90, 120),
        rng.random(300, "f4"),
        rng.random(300) < 0.8,
    )
    index, filled = suppress(np.where(valid[:, None], boxes, np.nan), scores, valid, 0.4, 300)
    kept = np.asarray(index)[np.asarray(filled)]
    beats = (iou(boxes[kept, None], boxes) > 0.4) & (scores[kept, None] > scores)
    assert np.flatnonzero(valid & ~beats.any(axis=0)).tolist() == sorted(kept)
    assert (np.diff(scores[kept]) <= 0).all()


@pytest.mark.parametrize("pool", POOLS, ids=["max", "mean"])
def test_pooling_stays_in_range_and_ignores_padding(rng, pool):
    features, boxes = rng.uniform(1, 2, (9, 11, 2)).astype("f4"), random_boxes(rng, 20, 32, 40)
    pooled = pool(features, boxes)
    assert pooled.min() >= 1 - 1e-5 and pooled.max() <= 2 + 1e-5
    np.testing.assert_allclose(pool(3 * features + 1, boxes), 3 * pooled + 1, 1e-5)
    padded = pool(pad_with_nan(features, 3, 5), boxes, size=np.array([9, 11]))
    np.testing.assert_allclose(padded, pooled, 1e-5)


def test_hgps(rng):
    def clusters(result):
        return sorted(sorted(result.boxes[row].tolist()) for row in result.cluster_members)

    heat = ndimage.gaussian_filter(rng.random((60, 80)), 5)
    heat, hgps = (heat - heat.min()) / np.ptp(heat), Hgps(0.5, 0.7, min_area=0)
    given = Proposals.plain(random_boxes(rng, 400, 60, 80), rng.random(400)).clipped((60, 80))
    found = hgps(given, [(2, heat)])
    assert set(map(tuple, given.boxes)) <= set(map(tuple, found.boxes))
    assert set(found.cluster_classes) == {2} and found.cluster_members.sum(axis=0).max() == 1
    for x1, y1, x2, y2 in found.boxes[found.cluster_members.any(axis=0)]:
        assert heat[y1:y2, x1:x2].max() >= 0.5
    assert clusters(hgps(given.take(rng.permutation(len(given.boxes))), [(2, heat)])) == clusters(
        found
    )
    # A heatmap that is smaller than its image stands for the one of full size.
    large = given._replace(boxes=3 * given.boxes)
    whole = hgps(large, [(2, heat.repeat(3, axis=0).repeat(3, axis=1))])
    regions = hgps.regions([(2, heat)], (180, 240))
    assert clusters(hgps.cluster(large, regions, (180, 240))) == clusters(whole)
