import jax.numpy as jnp
import numpy as np

from ovwsod_jax.ops import boxes, host_boxes
from ovwsod_jax.ops.matching import match
from tests.support import random_boxes


def test_iou_of_known_pairs():
    others = np.array([[0, 0, 10, 5], [5, 5, 15, 15], [10, 0, 20, 10], [3, 3, 3, 3]], np.float32)
    square, expected = np.array([0, 0, 10, 10], np.float32), [1 / 2, 1 / 7, 0, 0]
    np.testing.assert_allclose(boxes.overlap(square, others).iou(), expected, rtol=1e-6)
    np.testing.assert_allclose(host_boxes.iou(square, others), expected, rtol=1e-6)
    assert boxes.overlap(others[3], others[3]).iou() == 0


def test_an_iou_exactly_on_a_threshold():
    sides = jnp.arange(1.0, 400)
    zero = 0 * sides
    whole, tenth = (jnp.stack([zero, zero, n * sides, sides + 3], axis=1) for n in (10, 1))
    assert boxes.overlap(whole, tenth).at_least(0.1).all()
    assert not boxes.overlap(whole, tenth).above(0.1).any()


def test_decode_inverts_encode_and_caps_growth():
    source, target = (random_boxes(np.random.default_rng(i), 50, 9, 9) for i in (0, 1))
    source[:, 2:] += 1
    deltas = boxes.encode(source, target, (10, 5))
    np.testing.assert_allclose(boxes.decode(source, deltas, (10, 5)), target, atol=1e-4)
    grown = boxes.decode(jnp.array([-8.0, -8, 8, 8]), jnp.array([0.0, 0, 99, 0]), (10, 5))
    np.testing.assert_allclose(grown, [-500, -8, 500, 8], rtol=1e-5)


def test_match_takes_the_first_valid_target_among_equals():
    targets = jnp.array([[np.nan] * 4, [0, 0, 4, 4], [0, 0, 4, 4], [6, 6, 9, 9]])
    queries = jnp.array([[0.0, 0, 4, 2], [6, 6, 9, 9], [20, 20, 30, 30]])
    index, overlap = match(queries, targets, jnp.array([False, True, True, True]))
    assert index.tolist() == [1, 3, 1]
    assert overlap.iou().tolist() == [0.5, 1, 0]
    assert not match(queries, targets, jnp.zeros(4, bool))[1].iou().any()
