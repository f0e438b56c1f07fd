import jax
import numpy as np
import pytest

from ovwsod_jax.ops.roi_pool import roi_pool
from tests.support import assert_relative, pad_with_nan, random_boxes


@pytest.mark.reference
@pytest.mark.parametrize("padding", [(0, 0), (5, 11)])
@pytest.mark.parametrize("name", ["general", "ties", "wide"])
def test_matches_the_authors(reference, name, padding):
    values = reference("dance/roi_pool")
    features, output, grad_output, grad_features = (
        np.moveaxis(values[f"{name}/{field}"], 1, -1)
        for field in ("features", "output", "grad_output", "grad_features")
    )
    height, width = features.shape[1:3]

    @jax.jit
    def run(image, boxes, cotangent):
        size = np.array([height, width])
        pooled, pull = jax.vjp(lambda x: roi_pool(x, boxes, stride=8, size=size), image)
        return pooled, pull(cotangent)[0]

    grads = []
    for i, image in enumerate(features):
        own = values[f"{name}/box_image"] == i
        cotangent = grad_output * own[:, None, None, None]
        pooled, grad = run(pad_with_nan(image, *padding), values[f"{name}/boxes"], cotangent)
        np.testing.assert_array_equal(pooled[own], output[own])
        assert not grad[height:].any() and not grad[:, width:].any()
        grads.append(grad[:height, :width])
    assert_relative(np.stack(grads), grad_features, 1e-5)


def bin_by_bin(features, box, bins):
    def spans(first, last):
        first, last = (int(np.sign(x) * np.floor(abs(x) + 0.5)) for x in (first, last))
        edges = np.arange(bins + 1, dtype="f") * (np.float32(max(last - first + 1, 1)) / bins)
        starts, ends = (np.maximum(first + x.astype(int), 0) for x in (edges, np.ceil(edges)))
        return list(map(slice, starts[:-1], ends[1:], strict=True))

    cells = [[features[y, x] for x in spans(box[0], box[2])] for y in spans(box[1], box[3])]
    return [[c.max(axis=(0, 1)) if c.size else [0, 0] for c in row] for row in cells]


@pytest.mark.parametrize(("height", "width", "bins"), [(1, 1, 7), (40, 130, 7), (33, 9, 2)])
def test_any_box_even_far_larger_than_the_map(height, width, bins):
    rng = np.random.default_rng(width)
    features = rng.normal(-1, 1, (height, width, 2)).astype(np.float32)
    huge = random_boxes(rng, 30, 7 * height, 7 * width) - (3 * width, 3 * height) * 2
    boxes = np.concatenate([random_boxes(rng, 60, height, width), huge], dtype=np.float32)
    expected = [bin_by_bin(features, box, bins) for box in boxes]
    np.testing.assert_array_equal(roi_pool(features, boxes, stride=1, bins=bins), expected)
