"""Heads, labels and losses against the authors' code."""

import functools
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from ovwsod_jax.dance.heads import Heads, predictions
from ovwsod_jax.dance.labels import assign
from ovwsod_jax.dance.losses import image_losses, pseudo_boxes
from ovwsod_jax.data.canvases import stack
from ovwsod_jax.data.records import Found
from ovwsod_jax.engine.method import Term
from ovwsod_jax.engine.step import sharded_loss
from ovwsod_jax.ops.nms import detect
from tests.dance import parity
from tests.support import assert_relative, mesh_of, pad_with_nan

pytestmark = pytest.mark.reference


@pytest.fixture(params=["dance", "dance_reg", "dance_clamped", "wsbdn"])
def case(request, reference):
    inputs, expected = reference("dance/heads_inputs"), reference(f"dance/head_{request.param}")
    params = parity.our_params(parity.under(expected, "param/"))["heads"]
    stages = sum(name.startswith("classes") for name in params) - 1
    heads = Heads(inputs["image_labels"].shape[1], stages, f"deltas{stages}" in params)
    return SimpleNamespace(inputs=inputs, expected=expected, params=params, heads=heads)


def image(inputs, i, slots, spare):
    """(features, boxes, valid, supervision), with NaN in every unused slot."""
    count = inputs["num_proposals"][i]
    features, boxes = (
        pad_with_nan(parity.per_image(inputs, inputs[name])[i], slots - count)
        for name in ("features", "boxes")
    )
    return features, boxes, np.arange(slots) < count, parity.supervision(inputs, i, slots, spare)


def batch_loss(heads, block_size, devices):
    def loss(params, batch, _):
        def one(features, boxes, valid, given):
            logits = heads.apply({"params": params}, features, valid)
            return image_losses(logits, boxes, valid, given)

        return {k: Term(*v, block_size) for k, v in jax.vmap(one)(*batch).items()}, {}

    return sharded_loss(loss, mesh_of(devices))


@pytest.mark.parametrize(("spare", "spread"), [(0, False), (13, True)])
def test_losses_and_gradients_of_a_block(case, spare, spread):
    counts, expected = case.inputs["num_proposals"], case.expected
    features, *rest = stack(
        [image(case.inputs, i, counts.max() + spare, spare) for i in range(len(counts))]
    )
    loss = batch_loss(case.heads, len(counts), len(counts) if spread and len(counts) <= 4 else 1)
    (total, terms), (grads, grad_features) = jax.jit(
        jax.value_and_grad(lambda p, x: loss(p, (x, *rest), None), (0, 1), has_aux=True)
    )(case.params, features)

    assert terms.keys() == parity.under(expected, "loss/").keys()
    for name, value in terms.items():
        assert_relative(value, expected[f"loss/{name}"], 1e-5)
    assert_relative(total, expected["total_loss"], 1e-5)
    valid, grad_features = rest[1], np.asarray(grad_features)
    assert_relative(grad_features[valid], expected["grad_features"], 1e-5)
    assert not grad_features[~valid].any()
    for name, value in parity.under(expected, "grad/").items():
        actual = parity.their_tensor({"heads": grads}, name)
        if name.endswith("wgt_score.bias"):
            np.testing.assert_allclose(actual, value, rtol=0, atol=1e-6)
        else:
            assert_relative(actual, value, 1e-5)


def test_losses_of_single_images_without_padding(case):
    loss = jax.jit(batch_loss(case.heads, 1, 1))
    terms = [
        loss(case.params, stack([image(case.inputs, i, count, 0)]), None)[1]
        for i, count in enumerate(case.inputs["num_proposals"])
    ]
    for name, value in parity.under(case.expected, "solo_loss/").items():
        assert_relative([each[name] for each in terms], value, 1e-5)


def test_pseudo_boxes_and_labels(case):
    @jax.jit
    def stages(features, boxes, valid, given):
        logits = case.heads.apply({"params": case.params}, features, valid)
        teachers = pseudo_boxes(logits, boxes, valid, given)
        return [(each, assign(boxes, each, len(given.tags), 0.1)) for each in teachers]

    counts = case.inputs["num_proposals"]
    found = [stages(*image(case.inputs, i, counts.max() + 5, 2)) for i in range(len(counts))]
    for stage, images in enumerate(zip(*jax.device_get(found), strict=True)):
        expected = parity.under(case.expected, f"stage{stage}/")
        pseudo, labels = stack(images)
        real = np.arange(counts.max() + 5) < counts[:, None]
        np.testing.assert_array_equal(labels.classes[real], expected["labels"])
        ours = np.c_[np.nonzero(pseudo.valid)[0], pseudo.boxes[pseudo.valid]]
        ours = np.c_[ours, pseudo.classes[pseudo.valid]]
        theirs = np.c_[expected["pgt_image"], expected["pgt_boxes"], expected["pgt_classes"]]
        if stage:
            assert_relative(pseudo.scores[pseudo.valid], expected["pgt_scores"], 1e-5)
            assert_relative(labels.weights[real], expected["weights"], 1e-5)
        else:  # The authors list a box again for each further cluster, where it wins nothing.
            ours, theirs = (
                rows[np.sort(np.unique(rows[:, :5], axis=0, return_index=True)[1])]
                for rows in (ours, theirs)
            )
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("padded", [False, True])
def test_scores_and_detections(case, padded):
    expected, counts = case.expected, case.inputs["num_proposals"]
    select = functools.partial(
        detect,
        score_threshold=float(expected["test_score_thresh"]),
        nms_threshold=float(expected["test_nms_thresh"]),
        limit=100,
    )

    @jax.jit
    def run(features, boxes, valid, size):
        logits = case.heads.apply({"params": case.params}, features, valid)
        scores, boxes = predictions(logits, boxes, valid)
        return scores, select(boxes, scores[:, :-1], valid, size)

    all_scores = []
    for i, count in enumerate(counts):
        arrays = image(case.inputs, i, counts.max() + 9 if padded else count, 0)[:3]
        scores, detections = jax.device_get(run(*arrays, case.inputs["image_size"][i]))
        all_scores.append(scores[:count])
        if "det_image" in expected:
            found = Found(*(field[detections.valid] for field in detections[:3]))
            own = expected["det_image"] == i
            theirs = (expected[f"det_{name}"][own] for name in ("boxes", "scores", "classes"))
            parity.assert_same_detections(found, *theirs, 1e-5)
    assert_relative(np.concatenate(all_scores), expected["test_scores"], 1e-5)
