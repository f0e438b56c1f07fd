"""Each part of CoDet against values from the authors' code, with its gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ovwsod_jax import settings
from ovwsod_jax.codet import captions, discovery, groups, regions, rpn
from ovwsod_jax.codet.examples import make_truth
from ovwsod_jax.codet.method import Codet
from ovwsod_jax.data.embeddings import unit_rows
from ovwsod_jax.data.records import Record
from ovwsod_jax.engine import optimizer
from ovwsod_jax.ops import boxes as box_ops
from ovwsod_jax.ops.matching import match
from ovwsod_jax.ops.roi_align import pyramid_roi_align, roi_align
from ovwsod_jax.ops.sampling import Sample
from tests.support import assert_relative, pad_with_nan, under

pytestmark = pytest.mark.reference

LN2 = np.log(2)


@pytest.fixture
def load(reference):
    return lambda name, prefix="": under(reference(f"codet/{name}"), prefix)


def close(actual, expected):
    assert_relative(actual, expected, 1e-4)


def layers(ref, names):
    return {k: {"kernel": ref[f"{v}.weight"].T, "bias": ref[f"{v}.bias"]} for k, v in names.items()}


@pytest.mark.parametrize("name", ["discovery_g2", "discovery_g4", "discovery_g4_guided"])
def test_discovery(load, name):
    ref = load(name)
    size, (images, slots, _) = int(ref["group_size"]), ref["z"].shape
    guidance, vocabulary = "l1" if ref["text_guidance"] else "none", unit_rows(ref["vocab"])
    concept, valid = np.repeat(ref["concept"], size), np.arange(slots) < ref["count"][:, None]
    proposals = rpn.Proposals(ref["boxes"], np.zeros(valid.shape), valid)
    supports = discovery.supports(np.arange(images), size)
    params = layers(ref, {"fc1": "fc1", "fc2": "fc2"})

    def run(z, params, rule="mlp", counted=ref["class_mask"][:, :-1]):
        z = jnp.where(valid[..., None], z, 0)
        shares = jax.vmap(discovery.Discovery(rule, guidance).apply, (None, 0, 0, 0, 0))(
            {"params": params}, z, proposals, z[supports], vocabulary[concept]
        )
        prototypes = jnp.einsum("bn,bnd->bd", shares, z)
        each = jax.vmap(captions.region_word, (0, None, 0, 0))(
            prototypes, vocabulary, concept, counted
        )
        return ref["weight"] * (each + LN2).mean(), (shares, prototypes, each + LN2)

    alike = jax.vmap(discovery.similarity, (0, 0, 0, None))(
        ref["z"], ref["z"][supports], vocabulary[concept], guidance
    )
    close(alike.reshape(images, slots, -1), ref["similarity"])
    padded = np.where(valid[..., None], ref["z"], np.nan)
    (loss, (shares, prototypes, each)), grads = jax.value_and_grad(run, (0, 1), True)(
        padded, params
    )
    # Their softmax also covers the padding, which only scales the shares and the prototype.
    real = (ref["p"] * valid).sum(axis=1, keepdims=True)
    close(shares * real, ref["p"] * valid)
    close(prototypes * real, ref["prototype"])
    close(regions.classify(prototypes, vocabulary), ref["logits"][:, :-1])
    close(each, ref["loss_per_image"])
    close(loss, ref["loss"])
    close(grads[0], ref["grad/z"])
    close(grads[1]["fc1"]["kernel"].T, ref["grad/fc1.weight"])
    close(grads[1]["fc1"]["bias"], ref["grad/fc1.bias"])
    close(grads[1]["fc2"]["kernel"].T, ref["grad/fc2.weight"])
    np.testing.assert_allclose(grads[1]["fc2"]["bias"], ref["grad/fc2.bias"], atol=1e-5)

    for rule in ("max_size", "region_word"):
        _, (shares, _, each) = run(padded, {}, rule, np.ones((images, len(vocabulary)), bool))
        np.testing.assert_array_equal(shares.argmax(axis=1), ref[f"{rule}/index"])
        close(each, ref[f"{rule}/loss"])
    by_support = ref["similarity"].reshape(images, slots, size - 1, slots)
    best = np.where(valid[supports][:, None], by_support, -np.inf).max(axis=3).mean(axis=2)
    picked = run(padded, {}, "heuristic")[1][0].argmax(axis=1)
    np.testing.assert_array_equal(picked, np.where(valid, best, -np.inf).argmax(axis=1))


@pytest.mark.parametrize("case", ["one_device", "three_devices", "mixed"])
def test_image_text(load, case):
    ref = load("image_text")
    blocks = np.flatnonzero(ref[f"{case}/has_captions"])
    texts = unit_rows(ref["captions"][blocks].reshape(-1, 512))
    constant = 1.25 * LN2 * 4 * (len(ref[f"{case}/has_captions"]) - len(blocks))

    def run(z):
        each = (
            jax.vmap(lambda z, row: captions.image_text(z, texts, row, 4, 0.125, 1.25))(
                z.reshape(-1, 512), jnp.arange(len(texts))
            ).reshape(-1, 4)
            + constant
        )
        return ref["weight"] * each.mean(axis=1).sum(), each

    grad, each = jax.grad(run, has_aux=True)(ref["z"][blocks])
    close(each, ref[f"{case}/loss_per_image"][blocks])
    close(ref["weight"] * each.mean(axis=1), ref[f"{case}/loss"][blocks])
    close(grad, ref[f"{case}/grad_z"][blocks])


def test_predictor(load):
    ref = load("box_head", "classifier/")
    names = {"embedding": "cls_score.linear", "box1": "bbox_pred.0", "box2": "bbox_pred.2"}

    def run(x, table):
        embeddings, deltas = regions.Predictor(512).apply({"params": layers(ref, names)}, x)
        return regions.classify(embeddings, unit_rows(ref[table])), deltas

    logits, deltas = run(ref["x"], "detection_text")
    close(logits, ref["logits"][:, :-1])
    close(deltas, ref["deltas"])
    close(run(ref["x"], "concept_text")[0], ref["concept_logits"][:, :-1])
    grad = jax.grad(lambda x: jnp.sum(run(x, "detection_text")[0] * ref["cotangent"][:, :-1]))
    close(grad(ref["x"]), ref["grad_x"])


@pytest.mark.parametrize("case", ["coco", "fed"])
def test_region_losses(load, case):
    ref = load("box_head", f"{case}/")
    coding, classes = tuple(ref["coder_weights"][1:3].tolist()), len(ref["class_mask"])
    close(box_ops.encode(ref["boxes"], ref["gt_boxes"], coding), ref["target_deltas"])
    close(box_ops.decode(ref["boxes"], ref["large_deltas"], coding), ref["decoded"])
    labels = np.append(np.where(ref["labels"] < classes, ref["labels"], -1), [-1] * 5)
    boxes, targets = pad_with_nan(ref["boxes"], 5), pad_with_nan(ref["gt_boxes"], 5)
    chosen = regions.Regions(boxes, np.arange(53), labels, np.arange(53) < 48)
    given = chosen, make_truth(targets, labels, 53), ref["class_mask"], regions.Stage(0.5, coding)

    def run(logits, deltas):
        terms = jnp.stack(regions.losses(logits, deltas, *given)) / 48
        return terms.sum(), terms

    inputs = pad_with_nan(ref["logits"][:, :-1], 5), pad_with_nan(ref["deltas"], 5)
    grads, terms = jax.grad(run, (0, 1), has_aux=True)(*inputs)
    close(terms[0], ref["loss_cls"])
    close(terms[1], ref["loss_box_reg"])
    close(grads[0], np.pad(ref["grad_logits"][:, :-1], ((0, 5), (0, 0))))
    close(grads[1], np.pad(ref["grad_deltas"], ((0, 5), (0, 0))))


def check_pooling(features, boxes, out, cotangent, grad, **options):
    """The arrays are in PyTorch's order of axes."""
    pool = jax.jit(lambda x, boxes: roi_align(x, boxes, **options))
    pooled, back = jax.vjp(lambda x: pool(x, boxes), features.transpose(1, 2, 0))
    close(pooled.transpose(0, 3, 1, 2), out)
    if grad is not None:
        close(back(cotangent.transpose(0, 2, 3, 1))[0].transpose(2, 0, 1), grad)


def test_roi_align(load):
    ref = load("roi_align", "c4/")
    for i, features in enumerate(ref["features"]):
        boxes, out, cotangent = (ref[k][ref["image"] == i] for k in ("boxes", "out", "cotangent"))
        check_pooling(features, boxes, out, cotangent, ref["grad_features"][i], stride=16, bins=14)
        check_pooling(features, boxes, out[..., ::2, ::2], None, None, stride=16, bins=14, step=2)


def test_roi_align_on_a_pyramid(load):
    ref = load("roi_align", "fpn/")
    levels = [ref[f"p{level}"][0].transpose(1, 2, 0) for level in (3, 4, 5)]

    def pool(levels, bins, stride=8):
        size = np.array(levels[0].shape[:2])
        pooled = pyramid_roi_align(levels, ref["boxes"], stride=stride, bins=bins, size=size)
        return pooled.transpose(0, 3, 1, 2)

    pool = jax.jit(pool, static_argnums=(1, 2))
    pooled, back = jax.vjp(lambda levels: pool(levels, 7), levels)
    close(pooled, ref["out7"])
    close(pool(levels, 14), ref["out14"])
    for level, grad in zip((3, 4, 5), back(ref["cotangent7"])[0], strict=True):
        close(grad.transpose(2, 0, 1), ref[f"grad_p{level}"][0])
    numbered = [np.full((512 >> level, 640 >> level, 1), level, "f4") for level in (2, 3, 4, 5)]
    found = pool(numbered, 7, 4).max(axis=(1, 2, 3))
    np.testing.assert_array_equal(found.round()[found > 0], ref["level_p2_p5"][found > 0])
    assert (found > 0).sum() >= 20


@pytest.fixture
def rpn_case(load):
    ref = load("rpn")
    boxes = rpn.Rpn(16, (32, 64, 128, 256, 512), (0.5, 1.0, 2.0)).anchors(10, 14)
    close(boxes, ref["anchors"])
    truths = [
        make_truth(ref[f"gt_boxes/{i}"], [0] * len(ref[f"gt_boxes/{i}"]), 12) for i in range(3)
    ]
    for truth in truths:
        truth.boxes[~truth.valid] = np.nan

    def anchors(i, logits=ref["objectness"], deltas=ref["deltas"]):
        outputs = logits[i].transpose(1, 2, 0).ravel(), deltas[i].transpose(1, 2, 0).reshape(-1, 4)
        return rpn.Anchors(boxes, np.ones(len(boxes), bool), *outputs)

    return ref, anchors, jax.device_put(truths)


def test_rpn_labels_and_proposals(rpn_case):
    ref, anchors, truths = rpn_case
    propose = jax.jit(rpn.propose, static_argnums=(2, 3))
    for i, truth in enumerate(truths):
        positive, negative = map(np.asarray, rpn.label(anchors(i), truth))
        sure = ~ref["tied"][i]
        np.testing.assert_array_equal((2 * positive + negative - 1)[sure], ref["labels"][i, sure])
        nearest, theirs = (
            match(anchors(i).boxes, truth.boxes, truth.valid)[0],
            ref["labels"][i] == 1,
        )
        np.testing.assert_array_equal(nearest[theirs], ref["matched"][i, theirs])
        for mode, sizes in (("train", (1200, 200)), ("test", (600, 400))):
            boxes, logits, valid = jax.device_get(
                propose(anchors(i), ref["image_sizes"][i], *sizes)
            )
            np.testing.assert_array_equal(logits[valid], ref[f"{mode}/logits/{i}"])
            close(boxes[valid], ref[f"{mode}/boxes/{i}"])


def test_rpn_losses(rpn_case):
    ref, anchors, truths = rpn_case

    def run(logits, deltas):
        terms = 0
        for i, labels in enumerate(ref["sampled_labels"]):
            index = np.argsort(-labels, kind="stable")[:300]
            drawn = Sample(index, labels[index] == 1, labels[index] >= 0)
            boxes, _, *outputs = (x[drawn.chosen] for x in anchors(i, logits, deltas))
            terms += jnp.stack(rpn.losses(boxes, *outputs, truths[i], drawn)) / (3 * 256)
        return terms.sum(), terms

    grads, terms = jax.jit(jax.grad(run, (0, 1), has_aux=True))(ref["objectness"], ref["deltas"])
    close(terms[0], ref["loss_rpn_cls"])
    close(terms[1], ref["loss_rpn_loc"])
    close(grads[0], ref["grad_objectness"])
    close(grads[1], ref["grad_deltas"])


def test_sampling(load):
    ref = load("sampling")
    rows = [*ref["detection_classes"], *ref["caption_tags"]]
    names = [tuple(f"{c:02}" for c in row if c >= 0) for row in rows]
    records = [
        Record("", None, (height, width), "", tuple(set(own)), mentions=own)
        for (width, height), own in zip(ref["width_height"], names, strict=True)
    ]
    boxed, threshold = records[:200], float(ref["threshold"])
    close(groups.repeat_factors(boxed, threshold), ref["image_repeat_factors"])
    concepts = groups.Groups(records[200:], lambda record: record.mentions).chances
    for rule, value in (("uniform", 0), ("repeat", threshold)):
        classes = groups.Groups(boxed, lambda record: record.tags, value).chances
        chances = np.concatenate([classes / 5, concepts * 4 / 5])
        close(chances.sum(axis=1), ref[f"probability_{rule}"])
        close(chances[:, 0] / chances.sum(axis=1), ref["portrait_probability"])
    recipes = dict(ovcoco="ovcoco", ovlvis="ovlvis_r50", ovlvis_box="ovlvis_r50")
    for key, name in (recipes | {"ovlvis_swinb": "ovlvis_swinb"}).items():
        config = settings.load(f"codet_{name}", {})
        _, rate = optimizer.for_stage(
            config.optimizer, Codet(config, []).stages()["box" not in key]
        )
        # Near its end a cosine in float32 is good to a ten-millionth of the rate.
        np.testing.assert_allclose(
            rate(ref["lr/step"]), ref[f"lr/{key}"], 1e-4, 1e-7 * config.optimizer.rate
        )
