import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ovwsod_jax.ops.host_boxes import iou
from ovwsod_jax.ops.nms import detect, nms
from tests.support import random_boxes


def greedy(boxes, scores, valid, threshold, groups):
    kept = []
    for i in np.argsort(-scores, kind="stable"):
        rivals = [j for j in kept if groups[j] == groups[i]]
        if valid[i] and not (iou(boxes[rivals].astype(float), boxes[i]) > threshold).any():
            kept.append(i)
    return kept


def survivors(*arguments):
    index, filled = nms(*(jnp.asarray(x) if np.ndim(x) else x for x in arguments))
    return index[filled].tolist()


@pytest.mark.parametrize(
    ("threshold", "limit", "groups"),
    [(0, 50, 1), (0.1, 900, 3), (0.3, 40, 1), (0.7, 900, 1), (1, 600, 2)],
)
def test_equals_greedy_suppression(threshold, limit, groups):
    rng = np.random.default_rng(limit)
    boxes, valid = random_boxes(rng, 700, 60, 80), rng.random(700) < 0.9
    scores, group = rng.integers(-50, 50, 700).astype(np.float32), rng.integers(groups, size=700)
    expected = greedy(boxes, scores, valid, threshold, group)[:limit]
    boxes[~valid], scores[~valid] = np.nan, np.nan
    assert survivors(boxes, scores, valid, threshold, limit, group) == expected


def test_a_chain_across_tiles_keeps_every_second_box():
    boxes = np.arange(601.0)[:, None] * (2, 0, 2, 0) + (0, 0, 3, 1)
    kept = survivors(boxes, -np.arange(601.0), np.ones(601, bool), 0.1, 400)
    assert kept == list(range(0, 601, 2))


@pytest.mark.parametrize(("tenths", "kept"), [(3, [0]), (5, [0, 1]), (7, [0, 1])])
def test_an_iou_on_the_threshold_goes_as_in_torchvision(tenths, kept):
    boxes = [[0.0, 0, 10, 10], [0, 0, 10, tenths]]
    assert survivors(boxes, [1.0, 0.5], [True, True], tenths / 10, 2) == kept


def test_nothing_to_keep():
    assert survivors(np.ones((3, 4)), np.ones(3), np.zeros(3, bool), 0.5, 4) == []
    assert survivors(np.ones((0, 4)), np.ones(0), np.zeros(0, bool), 0.5, 4) == []


def test_detect_clips_filters_and_works_in_a_batch():
    boxes = jnp.array([[-5, 0, 10, 10], [0, 0, 10, 9], [20, 0, 50, 10], [0, 0, np.inf, 1]])[:, None]
    scores = jnp.array([[0.9, 0.2], [0.8, 0.7], [0.001, 0.3], [1, 1]])

    def run(valid):
        limits = {"score_threshold": 0.01, "nms_threshold": 0.5, "limit": 5}
        return detect(boxes, scores, valid, jnp.array([20, 30]), **limits)

    found = jax.vmap(run)(jnp.array([[True] * 4, [False] * 4]))
    assert found.valid.sum(axis=1).tolist() == [3, 0]
    assert found.boxes[0, :3].tolist() == [[0, 0, 10, 10], [0, 0, 10, 9], [20, 0, 30, 10]]
    assert found.labels[0, :3].tolist() == [0, 1, 1]


def test_merging_averages_the_close_boxes_of_a_class_by_their_scores():
    boxes = jnp.array([[0, 0, 10, 10], [0, 0, 10, 14], [0, 0, 10, 19], [0, 0, 10, np.nan]])[:, None]
    scores = jnp.array([[0.6, 0], [0.2, 0], [0.1, 0.5], [0.9, 0.9]])
    limits = {"score_threshold": 0.01, "nms_threshold": 0.4, "limit": 3, "merge_above": 0.6}
    found = detect(boxes, scores, jnp.ones(4, bool), jnp.array([20, 30]), **limits)
    np.testing.assert_allclose(found.boxes, [[0, 0, 10, 11], [0, 0, 10, 19], [0, 0, 0, 0]])
