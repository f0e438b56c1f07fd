"""Heads, labels and losses against the authors' code."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ovwsod_jax import settings
from ovwsod_jax.dance import model
from ovwsod_jax.dance.importing import heads_layout
from ovwsod_jax.dance.labels import assign
from ovwsod_jax.dance.losses import image_losses
from ovwsod_jax.dance.teachers import Voting, pseudo_boxes
from ovwsod_jax.data.canvases import pad, stack
from ovwsod_jax.data.records import Found
from ovwsod_jax.engine.method import Term
from ovwsod_jax.engine.step import sharded_loss
from ovwsod_jax.nets import layouts
from ovwsod_jax.nets.weights import Tensors
from ovwsod_jax.ops.nms import detect
from tests.dance import parity
from tests.support import assert_relative, mesh_of, pad_with_nan, under, write_pth

pytestmark = pytest.mark.reference


FULL = pytest.mark.acceptance
# The variant of each reference file.
VARIANTS = {name: name for name in ("dance", "wsbdn", "wsddn", "oicr", "mist", "pcl", "slv")}
VARIANTS |= {"dance_reg": "regress", "dance_clamped": "dance", "oicr_reg": "oicr_regress"}


@pytest.fixture(params=VARIANTS)
def case(request, reference, tmp_path):
    inputs, expected = reference("dance/heads_inputs"), reference(f"dance/head_{request.param}")
    config = settings.load(f"dance_voc07:{VARIANTS[request.param]}", {})
    heads = model.heads(config.model, inputs["image_labels"].shape[1])
    tensors = under(expected, "param/")
    file = write_pth(tmp_path / "heads.pth", {f"roi_heads.{k}": v for k, v in tensors.items()})
    params = layouts.read(Tensors(str(file)), heads_layout(heads), "")["heads"]
    assert config.eval.score_threshold == pytest.approx(expected["test_score_thresh"])
    assert config.eval.nms_threshold == pytest.approx(expected["test_nms_thresh"])
    return SimpleNamespace(
        inputs=inputs, expected=expected, params=params, heads=heads, config=config
    )


def image(case, i, slots, spare):
    """(features, boxes, valid, supervision, size, PCL's top sets), with NaN in unused slots."""
    inputs, clustered = case.inputs, case.config.model.teacher == "clusters"
    count, given = (
        inputs["num_proposals"][i],
        parity.supervision(inputs, i, slots, spare, clustered),
    )
    features, boxes = (
        pad_with_nan(parity.per_image(inputs, inputs[name])[i], slots - count)
        for name in ("features", "boxes")
    )
    if (sizes := case.expected.get("top_set_size")) is not None:
        sizes = pad(sizes[:, inputs["image_labels"].nonzero()[0] == i], (3, len(given.classes)))
    return features, boxes, np.arange(slots) < count, given, inputs["image_size"][i], sizes


def teach(case, params, features, boxes, valid, given, size, top_sizes):
    logits = case.heads.apply({"params": params}, features, valid)
    canvas = tuple(case.inputs["image_size"].max(axis=0) + 3)
    voting = Voting(jnp.where(jnp.arange(20) == 14, 0.2, 0.5), 0.5, size, canvas)
    rule = case.config.model.teacher
    return logits, pseudo_boxes(rule, logits, boxes, valid, given, voting, top_sizes)[0]


def batch_loss(case, block_size, devices):
    def loss(params, batch, _):
        def one(features, boxes, valid, given, *rest):
            logits, pseudo = teach(case, params, features, boxes, valid, given, *rest)
            return image_losses(logits, boxes, valid, given.tags, pseudo, **case.config.loss)

        return {k: Term(*v, block_size) for k, v in jax.vmap(one)(*batch).items()}, {}

    return sharded_loss(loss, mesh_of(devices))


@pytest.mark.parametrize(("spare", "spread"), [pytest.param(0, False, marks=FULL), (13, True)])
def test_losses_and_gradients_of_a_block(case, spare, spread):
    counts, expected = case.inputs["num_proposals"], case.expected
    features, *rest = stack(
        [image(case, i, counts.max() + spare, spare) for i in range(len(counts))]
    )
    loss = batch_loss(case, len(counts), len(counts) if spread and len(counts) <= 4 else 1)
    (total, terms), (grads, grad_features) = jax.jit(
        jax.value_and_grad(lambda p, x: loss(p, (x, *rest), None), (0, 1), has_aux=True)
    )(case.params, features)

    assert terms.keys() == under(expected, "loss/").keys()
    for name, value in terms.items():
        assert_relative(value, expected[f"loss/{name}"], 1e-5)
    assert_relative(total, expected["total_loss"], 1e-5)
    valid, grad_features = rest[1], np.asarray(grad_features)
    assert_relative(grad_features[valid], expected["grad_features"], 1e-5)
    assert not grad_features[~valid].any()
    for name, value in under(expected, "grad/").items():
        actual = parity.their_tensor({"heads": grads}, name)
        if name.endswith(("wgt_score.bias", "det_score.bias")):
            np.testing.assert_allclose(actual, value, rtol=0, atol=1e-6)
        else:
            assert_relative(actual, value, 1e-5)


@FULL
def test_losses_of_single_images_without_padding(case):
    if "top_set_size" in case.expected:
        pytest.skip("their k-means drew other top sets for single images")
    loss = jax.jit(batch_loss(case, 1, 1))
    terms = [
        loss(case.params, stack([image(case, i, count, 0)]), None)[1]
        for i, count in enumerate(case.inputs["num_proposals"])
    ]
    for name, value in under(case.expected, "solo_loss/").items():
        assert_relative([each[name] for each in terms], value, 1e-5)


def test_pseudo_boxes_and_labels(case):
    @jax.jit
    def stages(features, boxes, *rest):
        _, pseudo = teach(case, case.params, features, boxes, *rest)
        return {k: (each, assign(boxes, each, 20, 0.1)) for k, each in pseudo.items()}

    counts = case.inputs["num_proposals"]
    found = [stages(*image(case, i, counts.max() + 5, 2)) for i in range(len(counts))]
    assert {f"stage{k}/labels" for k in found[0]} == {k for k in case.expected if "/labels" in k}
    for stage, (pseudo, labels) in stack(jax.device_get(found)).items():
        expected = under(case.expected, f"stage{stage}/")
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
        regressed = stage - 1 in case.heads.regressed
        assert_relative(ours, theirs, 1e-5 * regressed)


@pytest.mark.parametrize("padded", [pytest.param(False, marks=FULL), True])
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
        scores, boxes = case.heads.predictions(logits, boxes, valid)
        return scores, select(boxes, scores[:, :-1], valid, size)

    all_scores = []
    for i, count in enumerate(counts):
        arrays = image(case, i, counts.max() + 9 if padded else count, 0)[:3]
        scores, detections = jax.device_get(run(*arrays, case.inputs["image_size"][i]))
        all_scores.append(scores[:count])
        if "det_image" in expected:
            found = Found(*(field[detections.valid] for field in detections[:3]))
            own = expected["det_image"] == i
            theirs = (expected[f"det_{name}"][own] for name in ("boxes", "scores", "classes"))
            parity.assert_same_detections(found, *theirs, 1e-5)
    assert_relative(np.concatenate(all_scores), expected["test_scores"], 1e-5)
