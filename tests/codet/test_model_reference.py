"""The whole OV-COCO model against the authors', through the code that training uses."""

import jax
import numpy as np
import pytest
from flax import traverse_util
from safetensors.numpy import save_file

from ovwsod_jax import settings
from ovwsod_jax.codet import inference, objective, regions, rpn
from ovwsod_jax.codet.examples import Boxed, Captioned, make_truth, make_view
from ovwsod_jax.codet.method import Codet
from ovwsod_jax.data.canvases import stack
from ovwsod_jax.data.embeddings import unit_rows
from ovwsod_jax.data.records import Found, Record
from ovwsod_jax.engine import optimizer
from ovwsod_jax.engine.step import sharded_loss
from ovwsod_jax.nets import backbones
from ovwsod_jax.nets.weights import from_torch
from tests.support import assert_relative, mesh_of

pytestmark = pytest.mark.reference

HEADS = {
    "rpn/conv": "proposal_generator.rpn_head.conv",
    "rpn/logits": "proposal_generator.rpn_head.objectness_logits",
    "rpn/deltas": "proposal_generator.rpn_head.anchor_deltas",
    "predictor/embedding": "roi_heads.box_predictor.cls_score.linear",
    "predictor/box1": "roi_heads.box_predictor.bbox_pred.0",
    "predictor/box2": "roi_heads.box_predictor.bbox_pred.2",
    "discovery/fc1": "roi_heads.box_predictor.fc1",
    "discovery/fc2": "roi_heads.box_predictor.fc2",
}
OVERRIDES = {"train.proposals": "48", "eval.proposals": "48", "eval.detections": "40"}
OVERRIDES |= {"train.anchors": "4096", "discovery.regions": "8", "precision": "float32"}
CONFIG = settings.load("codet_ovcoco", OVERRIDES)


@pytest.fixture(scope="module")
def ref(reference):
    return reference("codet/tiny_ovcoco")


@pytest.fixture(scope="module")
def params(ref, tmp_path_factory):
    state = {k[6:]: v.astype(np.float32) for k, v in ref.items() if k.startswith("state/")}
    file = tmp_path_factory.mktemp("weights") / "model.safetensors"
    save_file(state, file)
    flat = traverse_util.flatten_dict(backbones.load("resnet50", str(file)), sep="/")
    for ours, theirs in HEADS.items():
        weight = state[f"{theirs}.weight"]
        weight = weight[:, :, 0, 0] if weight.shape[2:] == (1, 1) else weight
        flat |= {f"{ours}/{k}": v for k, v in from_torch(weight, state[f"{theirs}.bias"]).items()}
    flat["constants/classes"] = unit_rows(ref["detection_text"])
    flat["constants/concepts"] = unit_rows(ref["concept_text"])
    flat["constants/boxed"] = np.float32(ref["image_count"] > 0)
    return traverse_util.unflatten_dict(flat, "/")


def views(ref, count, extra):
    """One block of images, on a canvas that has `extra` pixels of noise beyond it."""
    images = [ref[f"image/{i}"][..., ::-1] for i in range(count)]
    extent = np.max([image.shape[:2] for image in images], axis=0)
    for image in images:
        noisy = np.random.default_rng(0).integers(0, 256, (*(extent + extra), 3), np.uint8)
        noisy[: image.shape[0], : image.shape[1]] = image
        yield make_view(noisy, image.shape[:2], extent, extent + extra)


def their_name(path):
    layer, _, part = path.rpartition("/")
    layer = HEADS.get(layer) or layer.replace("region_head", "roi/heads").replace("_", ".")
    layer = layer.replace("roi/heads", "roi_heads").replace("/", ".")
    return f"{layer}.{'weight' if part == 'kernel' else 'bias'}"


@pytest.mark.parametrize("extra", [0, 37])
def test_inference(ref, params, extra):
    network, (view,) = Codet(CONFIG, []).network(params), views(ref, 1, extra)

    @jax.jit
    def run(params, view):
        net = network.bound(params)
        scene = net.look(view)
        proposals = rpn.propose(scene.anchors, view.size, 6000, 48)
        embeddings, deltas = net.describe(scene, proposals.boxes)
        logits = regions.classify(embeddings, params["constants"]["classes"])
        found = inference.detect(CONFIG.eval, network, params, view)
        return scene.features, proposals, logits, deltas, found

    features, proposals, logits, deltas, found = jax.device_get(run(params, view))
    assert_relative(features[:8, :10].transpose(2, 0, 1), ref["test/res4"], 5e-4)
    assert_relative(proposals.boxes, ref["test/proposals"], 5e-4)
    assert_relative(proposals.logits, ref["test/proposal_scores"], 5e-4)
    assert_relative(logits, ref["test/logits"][0, :, :-1], 5e-4)
    assert_relative(deltas, ref["test/deltas"][0], 5e-4)
    found = Found.of(found, view.size, Record("", None, tuple(ref["test/output_size"]), ""))
    np.testing.assert_array_equal(found.labels, ref["test/classes"])
    assert_relative(found.boxes, ref["test/boxes"], 5e-4)
    assert_relative(found.scores, ref["test/scores"], 5e-4)


def check_step(ref, params, kind, function, batch, devices):
    """Compares the gradients, and gives our loss terms and theirs."""
    network = Codet(CONFIG, []).network(params)
    loss = sharded_loss(lambda p, x, _: function(CONFIG, network, p, x), mesh_of(devices))
    trained, frozen = optimizer.split(params, CONFIG.model.frozen)
    grads, terms = jax.jit(
        jax.grad(lambda p, x: loss(optimizer.merge(p, frozen), x, jax.random.key(0)), has_aux=True)
    )(trained, stack(batch))
    grads = {their_name(k): v for k, v in traverse_util.flatten_dict(grads, sep="/").items()}
    assert set(grads) == set(ref["grad_names"])
    norms = [np.linalg.norm(np.ravel(grads[name])) for name in ref["grad_names"]]
    assert_relative(norms, ref[f"{kind}/grad_norms"], 2e-3)
    first = np.transpose(grads["backbone.res3.0.conv1.weight"], (3, 2, 0, 1))
    assert_relative(first, ref[f"{kind}/grad_first"], 2e-2)
    return terms, dict(zip(ref[f"{kind}/loss_names"], ref[f"{kind}/losses"], strict=True))


@pytest.mark.parametrize(("extra", "devices"), [(0, 1), (37, 2)])
def test_detection_step(ref, params, extra, devices):
    batch = []
    for i, view in enumerate(views(ref, 2, extra)):
        truth = make_truth(ref[f"box/gt_boxes/{i}"], ref[f"box/gt_classes/{i}"], 6)
        truth.boxes[~truth.valid] = np.nan
        batch.append(Boxed(view, truth, np.uint32(i)))
    ours, theirs = check_step(ref, params, "box", objective.box_losses, batch, devices)
    for name in ("loss_cls", "loss_box_reg", "loss_rpn_cls", "loss_rpn_loc"):
        assert_relative(ours[name], theirs[name], 5e-4)


@pytest.mark.parametrize(("extra", "devices"), [(0, 1), (37, 4)])
def test_caption_step(ref, params, extra, devices):
    batch = [
        Captioned(
            view,
            ref["caption/concept"][0, i // 2],
            np.isin(np.arange(16), ref["caption/tags"][i]),
            unit_rows(ref["caption/text"][i]),
        )
        for i, view in enumerate(views(ref, 4, extra))
    ]
    ours, theirs = check_step(ref, params, "caption", objective.caption_losses, batch, devices)
    background = 0.1 * np.log(2)
    total = ours["loss_region_word"] + ours["loss_image_text"] + background
    assert_relative(total, theirs["image_loss"], 5e-4)
