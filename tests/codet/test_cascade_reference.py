"""The parts of the OV-LVIS model against values from the authors' code, with their gradients."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ovwsod_jax import settings
from ovwsod_jax.codet import centernet, inference, regions
from ovwsod_jax.codet import masks as mask_head
from ovwsod_jax.codet.cascade import Cascade
from ovwsod_jax.codet.examples import View, make_truth
from ovwsod_jax.codet.rpn import Proposals
from ovwsod_jax.data import masks
from ovwsod_jax.data.outlines import outline
from ovwsod_jax.ops.polygons import rasterise
from tests.support import assert_relative, pad_with_nan, under

pytestmark = pytest.mark.reference


def close(actual, expected):
    assert_relative(actual, expected, 1e-4)


def padded_truth(boxes, labels=None):
    truth = make_truth(boxes, [0] * len(boxes) if labels is None else labels, 12)
    truth.boxes[~truth.valid] = np.nan
    return jax.device_put(truth)


def levels(extent, logits, distances):
    """Their flat cells as our levels, each with a row and a column of NaN beyond the image."""
    start, found = 0, []
    for level in centernet.RANGES:
        shape = -(-np.array(extent) // 2**level)
        own, start = slice(start, start + shape.prod()), start + shape.prod()
        maps = logits[own].reshape(*shape, 1), distances[own].reshape(*shape, 4)
        heat, reach = (jnp.pad(x, ((0, 1), (0, 1), (0, 0)), constant_values=np.nan) for x in maps)
        found.append(centernet.cells(level, np.array(extent), heat[..., 0], reach))
    return found


def test_centernet_targets(reference):
    ref = under(reference("codet/centernet"), "")
    names = ("heatmap", "positive_count", "reg_mask", "reg_targets")
    cases = [((256, 320), ref[f"gt_boxes/{i}"], [ref[n][i] for n in names]) for i in range(3)]
    cases.append(((1280, 1280), ref["large/gt_boxes"], [ref[f"large/{n}"] for n in names]))

    @jax.jit(static_argnums=(0, 1))
    def run(extent, count, truth):
        cells = centernet.joined(levels(extent, jnp.zeros(count), jnp.zeros((count, 4))))
        return cells.valid, centernet.targets(cells, truth)

    for extent, boxes, expected in cases:
        valid, found = jax.device_get(run(extent, len(expected[0]), padded_truth(boxes)))
        for ours, theirs in zip(found, expected, strict=True):
            assert not ours[~valid].any()
            assert_relative(ours[valid] * 1, theirs * 1, 1e-4 * (theirs.dtype.kind == "f"))


def test_centernet_losses(reference):
    ref = under(reference("codet/centernet"), "")
    truths = jax.tree.map(
        lambda *x: jnp.stack(x), *(padded_truth(ref[f"gt_boxes/{i}"]) for i in range(3))
    )

    def one(logits, distances, truth):
        cells = centernet.joined(levels((256, 320), logits, distances))
        return centernet.losses(cells, centernet.targets(cells, truth))

    def run(*outputs):
        terms = {k: a.sum() / b.sum() for k, (a, b) in jax.vmap(one)(*outputs, truths).items()}
        return sum(terms.values()), terms

    grads, terms = jax.jit(jax.grad(run, (0, 1), has_aux=True))(ref["logits"], ref["reg"])
    for name, value in terms.items():
        close(value, ref[name])
    close(grads[0], ref["grad_logits"])
    close(grads[1], ref["grad_reg"])


@pytest.mark.parametrize(("mode", "sizes"), [("train", (400, 200)), ("test", (100, 256))])
def test_centernet_proposals(reference, mode, sizes):
    ref = under(reference("codet/centernet"), "")
    propose = jax.jit(lambda *outputs: centernet.propose(levels((256, 320), *outputs), *sizes))
    for i in range(3):
        found = jax.device_get(propose(ref["logits"][i], ref["reg"][i]))
        close(found.boxes[found.valid], ref[f"{mode}/boxes/{i}"])
        close(Cascade.objectness(None, found)[found.valid], ref[f"{mode}/scores/{i}"])


def test_cascade_training(reference):
    ref = under(reference("codet/cascade"), "")
    truth = padded_truth(ref["gt_boxes"], ref["gt_classes"])

    def run(logits, deltas):
        boxes, valid, terms, labels = pad_with_nan(ref["proposals"], 3), np.arange(67) < 64, [], []
        for i, stage in enumerate(Cascade.stages):
            chosen, counted = regions.label(boxes, valid, truth, stage), ref["train/class_mask"][i]
            labels.append(jnp.where(valid, chosen.labels % 61, -1)[:64])
            both = regions.losses(logits[i], deltas[i], chosen, truth, counted, stage)
            terms.append(jnp.stack(both) / valid.sum())
            boxes, filled = regions.refine(chosen.boxes, deltas[i], stage, ref["image_size"])
            valid &= filled
        return jnp.stack(terms).sum(), (jnp.stack(terms), labels)

    inputs = pad_with_nan(ref["logits"][..., :-1], 0, 3), pad_with_nan(ref["deltas"], 0, 3)
    grads, (terms, labels) = jax.jit(jax.grad(run, (0, 1), has_aux=True))(*inputs)
    np.testing.assert_array_equal(labels, ref["train/labels"])
    close(terms[:, 0], ref["train/loss_cls"])
    close(terms[:, 1], ref["train/loss_box_reg"])
    close(grads[0][:, :64], ref["train/grad_logits"][..., :-1])
    close(grads[1][:, :64], ref["train/grad_deltas"])


def test_cascade_inference(reference, monkeypatch):
    ref, entering = under(reference("codet/cascade"), ""), []

    def describe(_, boxes, stage):
        entering.append(boxes)
        return ref["logits"][stage, :, :-1], ref["deltas"][stage]

    given = SimpleNamespace(
        stages=Cascade.stages, look=id, describe=describe, segment=lambda *_: None
    )
    given.propose = lambda *_: Proposals(ref["proposals"], None, np.ones(64, bool))
    given.bound, given.objectness = lambda _: given, lambda _: ref["proposal_scores"]
    monkeypatch.setattr(regions, "classify", lambda logits, _: logits)
    config, view = settings.load("codet_ovlvis_r50", {}), View(None, ref["image_size"], None)
    found = inference.detect(config.eval, given, {"constants": {"classes": None}}, view)
    close(entering, ref["test/stage_boxes"])
    np.testing.assert_array_equal(found.labels[found.valid], ref["test/classes"])
    close(found.boxes[found.valid], ref["test/boxes"])
    close(found.scores[found.valid], ref["test/scores"])


def test_masks(reference):
    ref = under(reference("codet/mask"), "")
    outlines = outline([list(ref["polygons"][i]) for i in ref["matched"]], np.asarray, 24)
    outlines.vertices[:, 16:] = np.nan
    targets = jax.jit(jax.vmap(rasterise, (0, 0, None)), static_argnums=2)(
        outlines, ref["boxes"], 28
    )
    np.testing.assert_array_equal(targets, ref["targets"])

    def run(logits):
        return jnp.divide(*mask_head.loss(logits, ref["boxes"], outlines, np.ones(8, bool)))

    loss, grad = jax.jit(jax.value_and_grad(run))(ref["logits"])
    close(loss, ref["loss"])
    close(grad, ref["grad_logits"])
    chances, size = np.asarray(jax.nn.sigmoid(ref["logits"])), ref["pasted"].shape[1:]
    pasted = [
        masks.to_pixels(masks.paste(*each, size))
        for each in zip(chances, ref["boxes"], strict=True)
    ]
    assert np.mean(pasted != ref["pasted"], axis=(1, 2)).max() <= 1e-3
