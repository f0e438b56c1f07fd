"""The whole models, imported, against the authors', through the code that training uses."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from flax import traverse_util

from ovwsod_jax import workdir
from ovwsod_jax.codet import importing, inference, objective, regions
from ovwsod_jax.codet.examples import Boxed, Captioned, make_truth, make_view
from ovwsod_jax.codet.method import Codet
from ovwsod_jax.codet.source import Source
from ovwsod_jax.data import masks
from ovwsod_jax.data.canvases import stack
from ovwsod_jax.data.embeddings import unit_rows
from ovwsod_jax.data.outlines import outline
from ovwsod_jax.data.records import Found, Record
from ovwsod_jax.engine import optimizer
from ovwsod_jax.engine.step import sharded_loss
from ovwsod_jax.nets.weights import Tensors
from tests.support import assert_relative, final_params, imported, mesh_of, under

pytestmark = pytest.mark.reference

FULL = pytest.mark.acceptance
SHARED = {
    "train.proposals": 48,
    "eval.proposals": 48,
    "discovery.regions": 8,
    "precision": "float32",
}
OVCOCO = {"eval.detections": 40, "train.anchors": 4096}
OVLVIS = {"eval.detections": 20, "discovery.group_size": 4, "loss.federated": 10}
OVLVIS |= {"model.pyramid_channels": 64, "model.box_head.width": 16, "model.mask_channels": 12}
MODELS = {"ovcoco": ("codet_ovcoco", OVCOCO), "ovlvis": ("codet_ovlvis_r50", OVLVIS)}


@pytest.fixture(scope="module", params=MODELS)
def case(request, reference, tmp_path_factory):
    ref, (name, overrides) = reference(f"codet/tiny_{request.param}"), MODELS[request.param]
    folder = tmp_path_factory.mktemp(name)
    run = imported(name, under(ref, "state/"), folder, SHARED | overrides)
    config, params = workdir.read(run, {}).config, final_params(run)
    params["constants"]["boxed"] = np.float32(ref["image_count"] > 0)
    return SimpleNamespace(
        ref=ref,
        config=config,
        params=params,
        network=Codet(config, []).network(params),
        layout=importing.layout(config, Tensors(str(folder / "model.pth"))),
        lvis=request.param == "ovlvis",
    )


def views(case, count, padded):
    """One block of images, on a canvas that may have noise beyond it."""
    images = [case.ref[f"image/{i}"][..., :: 1 if case.lvis else -1] for i in range(count)]
    source = Source(case.config, (), "eval")
    extent = source.need([SimpleNamespace(size=image.shape[:2]) for image in images])
    canvas = extent + padded * np.array((32, 96) if case.lvis else 37)
    for image in images:
        noisy = np.random.default_rng(0).integers(0, 256, (*canvas, 3), np.uint8)
        noisy[: image.shape[0], : image.shape[1]] = image
        yield make_view(noisy, image.shape[:2], extent, canvas)


@pytest.mark.parametrize("padded", [pytest.param(False, marks=FULL), True])
def test_inference(case, padded):
    ref, (view,), settings = under(case.ref, "test/"), views(case, 1, padded), case.config.eval

    @jax.jit
    def run(params, view):
        net = case.network.bound(params)
        scene, stages = net.look(view), []
        proposals = net.propose(scene, view, settings.candidates, 48)
        boxes, maps, scores = proposals.boxes, {"res4": scene.features}, proposals.logits
        for number, stage in enumerate(net.stages):
            embeddings, deltas = net.describe(scene, boxes, number)
            stages.append((regions.classify(embeddings, params["constants"]["classes"]), deltas))
            boxes, _ = regions.refine(boxes, deltas, stage, view.size)
        if case.lvis:
            maps = net.pyramid(net.backbone(*view), view.extent)
            maps, scores = {f"p{i}": x for i, x in enumerate(maps, 3)}, net.objectness(proposals)
        found = inference.detect(settings, case.network, params, view)
        return maps, proposals.boxes, scores, stages, found

    maps, boxes, scores, stages, detections = jax.device_get(run(case.params, view))
    for name, ours in maps.items():
        assert_relative(
            ours.transpose(2, 0, 1)[tuple(map(slice, ref[name].shape))], ref[name], 5e-4
        )
    assert_relative(boxes, ref["proposals"], 5e-4)
    assert_relative(scores, ref["proposal_scores"], 5e-4)
    logits, deltas = stack(stages)
    assert_relative(logits, ref["logits"][..., :-1], 5e-4)
    assert_relative(deltas, ref["deltas"], 5e-4)
    found = Found.of(detections, view.size, Record("", None, tuple(ref["output_size"]), ""))
    np.testing.assert_array_equal(found.labels, ref["classes"])
    assert_relative(found.boxes, ref["boxes"], 5e-4)
    assert_relative(found.scores, ref["scores"], 5e-4)
    if case.lvis:
        assert_relative(detections.masks[:8], ref["mask_probs"], 2e-3)
        pasted = [masks.to_pixels(runs) for runs in found.masks[:8]]
        assert ref["masks"].any() and np.mean(pasted != ref["masks"]) <= 1e-3


def check_step(case, kind, function, batch, devices):
    """Compares the gradients, and gives our loss terms and theirs."""
    ref, config = case.ref, case.config
    loss = sharded_loss(lambda p, x, _: function(config, case.network, p, x), mesh_of(devices))
    trained, frozen = optimizer.split(case.params, config.model.frozen)
    grads, terms = jax.jit(
        jax.grad(lambda p, x: loss(optimizer.merge(p, frozen), x, jax.random.key(0)), has_aux=True)
    )(trained, stack(batch))
    theirs = {}
    for path, grad in traverse_util.flatten_dict(jax.device_get(grads), sep="/").items():
        names = case.layout[path].names
        theirs.update(zip(names, np.split(grad, len(names)), strict=True))
    # Their ImageNet classifier counts as trained, but is never used.
    norms = dict(zip(ref["grad_names"], ref[f"{kind}/grad_norms"], strict=True))
    norms = {name: norm for name, norm in norms.items() if ".base.fc." not in name}
    assert theirs.keys() == norms.keys()
    assert_relative([np.linalg.norm(theirs[name]) for name in norms], list(norms.values()), 2e-3)
    first = "bottom_up.base.layer1" if case.lvis else "res3"
    first = theirs[f"backbone.{first}.0.conv1.weight"].transpose(3, 2, 0, 1)
    assert_relative(first, ref[f"{kind}/grad_first"], 2e-2)
    return terms, dict(zip(ref[f"{kind}/loss_names"], ref[f"{kind}/losses"], strict=True))


@pytest.mark.parametrize(("padded", "devices"), [pytest.param(False, 1, marks=FULL), (True, 2)])
def test_detection_step(case, padded, devices):
    ref, batch, draws, outlines = under(case.ref, "box/"), [], None, None
    for i, view in enumerate(views(case, 2, padded)):
        if case.lvis:
            outlines = outline(list(map(list, ref[f"polygons/{i}"])), np.asarray, 20)
            draws = np.array([[*np.flatnonzero(mask), -1] for mask in ref["class_mask"]])
        truth = make_truth(ref[f"gt_boxes/{i}"], ref[f"gt_classes/{i}"], 6, outlines)
        truth.boxes[~truth.valid] = np.nan
        batch.append(Boxed(view, truth, np.uint32(i), draws))
    ours, theirs = check_step(case, "box", objective.box_losses, batch, devices)
    names = [name for name in theirs if name.startswith("loss")]
    assert set(names) == {name for name in ours if name.startswith("loss")}
    for name in names:
        assert_relative(ours[name], theirs[name], 5e-4)


@pytest.mark.parametrize(("padded", "devices"), [pytest.param(False, 1, marks=FULL), (True, 4)])
def test_caption_step(case, padded, devices):
    ref, size = under(case.ref, "caption/"), case.config.discovery.group_size
    counted = ref.get("class_mask", np.ones((1, 4, 17), bool))[..., :-1]
    batch = [
        Captioned(
            view,
            ref["concept"][:, i // size],
            counted[:, i],
            unit_rows(ref["text"][i]),
            np.uint32(i),
        )
        for i, view in enumerate(views(case, 4, padded))
    ]
    ours, theirs = check_step(case, "caption", objective.caption_losses, batch, devices)
    background = case.config.loss.captions * np.log(2)
    for stage in ("_stage0", "_stage1", "_stage2") if case.lvis else ("",):
        total = ours[f"loss_region_word{stage}"] + ours[f"loss_image_text{stage}"] + background
        assert_relative(total, theirs[f"image_loss{stage}"], 5e-4)
