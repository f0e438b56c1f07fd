import math
from fractions import Fraction

import jax
import numpy as np
import pytest

from ovwsod_jax.ops.roi_align import roi_align
from tests.support import assert_relative, pad_with_nan, random_boxes


def sample_by_sample(start, end, bins, cells):
    """The share of each cell in each bin of one axis, straight from the definition."""
    weights, side = np.zeros((bins, cells)), (end - start) / bins
    for j in range(bins):
        for i in range(count := math.ceil(side)):
            x = start + (j + (i + Fraction(1, 2)) / count) * side
            if -1 <= x <= cells:
                x = min(max(x, 0), cells - 1)
                weights[j, int(x)] += (1 - x % 1) / count
                weights[j, min(int(x) + 1, cells - 1)] += x % 1 / count
    return weights


def test_a_ramp_gives_the_centre_of_each_bin():
    ramp = np.broadcast_to(np.arange(8.0)[None, :, None], (8, 8, 1))
    pooled = roi_align(ramp, np.array([[2.0, 2, 14, 14]]), stride=2, bins=2)
    np.testing.assert_allclose(pooled[0, ..., 0], [[2, 5], [2, 5]], rtol=1e-6)


@pytest.mark.parametrize("chunk", [0, 4], ids=["banded", "dense"])
@pytest.mark.parametrize(("height", "width", "padding"), [(9, 31, 0), (9, 31, 4), (1, 2, 3)])
def test_equals_the_definition_with_its_gradient(height, width, padding, chunk):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(height, width, 3)).astype(np.float32)
    special = [[4, 4, 4, 9], [3, 3, 3.5, 3.5], [9, 9, 2, 2], [-4, -4, 8, 8], [-900, -70, 800, 90]]
    loose = random_boxes(rng, 40, 4 * height + 24, 4 * width + 24) - 12
    boxes = np.concatenate([loose, special], dtype=np.float32)
    cells = boxes.astype(float) / 4 - 0.5
    rows = np.array([sample_by_sample(b[1], b[3], 3, height) for b in cells])
    columns = np.array([sample_by_sample(b[0], b[2], 3, width) for b in cells])

    def pool(x, boxes):
        return roi_align(x, boxes, stride=4, bins=3, size=np.array([height, width]), chunk=chunk)

    pooled, pull = jax.vjp(pool, pad_with_nan(features, padding, padding), boxes)
    assert_relative(pooled, np.einsum("rpy,yxc,rqx->rpqc", rows, features, columns), 1e-5)
    cotangent = rng.normal(size=pooled.shape).astype(np.float32)
    grad, box_grad = pull(cotangent)
    expected = np.einsum("rpy,rpqc,rqx->yxc", rows, cotangent, columns)
    assert_relative(grad, np.nan_to_num(pad_with_nan(expected, padding, padding)), 1e-5)
    assert not box_grad.any()


def test_integer_boxes_exactly_on_a_jump():
    features = np.random.default_rng(0).normal(size=(1, 6, 1)).astype(np.float32)
    spans = [(x, x + width) for x in range(-40, 90) for width in (35, 70, 140, 210)]
    boxes = np.array([(x1, 7, x2, 8) for x1, x2 in spans], np.float32)
    exact = [[Fraction(x - 7, 14) for x in span] for span in spans]
    expected = [sample_by_sample(*span, 5, 6) @ features.ravel() for span in exact]
    pooled = jax.jit(lambda x, b: roi_align(x, b, stride=14, bins=5))(features, boxes)
    assert_relative(pooled[:, 0, :, 0], np.array(expected), 1e-5)


@pytest.mark.parametrize("batch", [1, 3, 8])
def test_samples_exactly_on_a_cell_count_once(batch):
    corners = np.random.default_rng(batch).integers(56, 200, (batch, 512, 4))
    boxes = (corners + (0, 0, 150, 150)).astype(np.float32)

    def pool(boxes):
        margin = (boxes[:, 2:] - boxes[:, :2]) / 8
        grown = boxes + jax.numpy.concatenate([-margin, margin], axis=1)
        return roi_align(np.ones((32, 32, 1), np.float32), grown, stride=14, bins=5)

    np.testing.assert_allclose(jax.jit(jax.vmap(pool))(boxes), 1, rtol=1e-5)


@pytest.mark.parametrize("bins", [1, 7])
def test_each_image_of_a_batch_is_pooled_as_by_dense_products(bins):
    rng = np.random.default_rng(0)
    features = rng.standard_normal((2, 6, 64, 512), "f4")
    boxes = np.stack([random_boxes(rng, 75, 6, width) for width in (64, 9)])

    def results(chunk):
        pool = jax.vmap(lambda x, boxes: roi_align(x, boxes, stride=1, bins=bins, chunk=chunk))
        pooled, pull = jax.vjp(lambda x: pool(x, boxes), features)
        return pooled, *pull(pooled)

    for both in zip(results(0), results(75), strict=True):
        assert_relative(*both, 1e-6)
