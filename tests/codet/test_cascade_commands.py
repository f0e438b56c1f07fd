"""The OV-LVIS models as a user runs them, at a tiny size."""

import json

import jax
import numpy as np
import pytest
from PIL import Image

from ovwsod_jax import settings
from ovwsod_jax.cli import main
from ovwsod_jax.codet.source import Source
from ovwsod_jax.data import masks
from ovwsod_jax.data.images import read_image
from ovwsod_jax.data.records import Record
from ovwsod_jax.data.sources import read_dataset
from ovwsod_jax.engine import method as methods
from tests.support import (
    assert_trees_close,
    final_params,
    flags,
    logged,
    losses,
    scores,
    train,
    under,
    write_pth,
)

FULL = pytest.mark.acceptance
WEIGHTS = {"r50": "tiny_ovlvis", "swinb": "tiny_swin", "eva02l": "tiny_eva"}


@pytest.fixture(scope="module")
def lvis(cache):
    """Drawn scenes as an LVIS file. Each mask is the upper left half of its box."""
    source = read_dataset("scenes://boxes/10", cache).source
    content = json.loads(source.read_text())
    for row in content["annotations"]:
        x, y, width, height = row["bbox"]
        row["segmentation"] = [[x, y, x + width, y, x, y + height]]
    for row in content["images"]:
        row |= {"neg_category_ids": [3], "not_exhaustive_category_ids": []}
    for row, frequency in zip(content["categories"], "fcrfr", strict=True):
        row |= {"frequency": frequency, "image_count": 9}
    (path := source.with_name("lvis.json")).write_text(json.dumps(content))
    return path


@pytest.fixture
def overrides(lvis, tiny_codet, reference, tmp_path):
    def overrides(model):
        state = under(reference(f"codet/{WEIGHTS[model]}"), "state/")
        shared = "precision data.cache data.captions text.weights discovery.regions train.log_every"
        return {name: tiny_codet[name] for name in shared.split()} | {
            "data.train": str(lvis),
            "data.eval": str(lvis),
            "data.long_side": "96",
            "concepts.names": "ball,flower,star,tile,wedge",
            "model.weights": str(write_pth(tmp_path / "weights.pth", state)),
            "model.pyramid_channels": "64",
            "model.box_head.width": "16",
            "model.mask_channels": "4",
            "model.square": "128" if model == "eva02l" else "0",
            "model.eva.head_width": "16",
            "model.eva.window": "3",
            "discovery.group_size": "2",
            "loss.federated": "4",
            "train.steps": "4",
            "train.batch_size": "4",
            "train.caption_ratio": "1",
            "train.block_size": "2",
            "train.caption_block_size": "2",
            "train.short_side": "96",
            "train.box_stage_side": "64",
            "train.caption_short_side": "64",
            "train.proposals": "32",
            "train.regions": "16",
            "train.object_slots": "5",
            "train.vertex_slots": "16",
            "optimizer.epsilon": "1e-4",
            "eval.report_images": "0",
            "eval.proposals": "16",
            "eval.detections": "10",
            "eval.score_threshold": "0",
        }

    return overrides


@pytest.mark.parametrize(
    "model", [pytest.param("r50", marks=FULL), pytest.param("swinb", marks=FULL), "eva02l"]
)
def test_train_eval_and_predict(model, overrides, lvis, tmp_path, request):
    config, run = f"codet_ovlvis_{model}", tmp_path / "run"
    assert main([f"--config={config}", f"--workdir={run}", *flags(overrides(model))]) == 0
    terms = {name: value for name, value in logged(run)[-1].items() if name.startswith("loss_")}
    assert len(terms) == 16 and sum(terms.values()) == pytest.approx(logged(run)[-1]["loss"])
    assert {"APc", "APf", "mask_APc", "mask_AP50_base"} < scores(run).keys()
    photo = lvis.parent / "images/boxes00000.jpg"
    assert main(["predict", f"--workdir={run}", f"--out={tmp_path}", str(photo)]) == 0
    rows = json.loads((tmp_path / "detections.json").read_text())
    assert {masks.to_pixels(row["mask"]).shape for row in rows} == {read_image(photo).shape[:2]}
    if request.node.get_closest_marker("acceptance"):
        one = train(config, tmp_path / "one", overrides(model) | {"data.eval": ""})
        assert_trees_close(losses(one), losses(run), 1e-4)
        assert_trees_close(final_params(one), final_params(run), 1e-4)


def test_batches(overrides):
    config = settings.load("codet_ovlvis_r50", overrides("r50") | {"train.steps": "40"})
    training = methods.read(config)
    method = methods.create(config, training.classes)
    for split, dataset in training.splits.items():
        method.prepare(dataset, split)
    batches = method.batches()
    halves = jax.tree.map(lambda *each: np.concatenate(each), batches(30, 0, 2), batches(30, 1, 2))
    assert_trees_close(halves, batches(30), 0)
    for step in range(0, 40, 3):
        (view, truth, _, draws), captioned = batches(step)
        assert view.image.shape[1:3] == ((96, 96) if captioned else (64, 64))
        assert (
            view.extent[::2] == np.ceil(np.maximum(view.size[::2], view.size[1::2]) / 32) * 32
        ).all()
        # A crop clips a box, but not its mask.
        corners, limit = truth.outlines.vertices[:, :, :3], view.size[:, None, ::-1]
        spans = np.dstack([corners.min(axis=2).clip(0, limit), corners.max(axis=2).clip(0, limit)])
        np.testing.assert_allclose(spans[truth.valid], truth.boxes[truth.valid], atol=1e-3)
        # Classes without boxes are drawn in the box-supervised stage alone.
        assert (draws[::2] == draws[1::2]).all()
        if captioned:
            assert (np.sort(draws) == [-1, 0, 1, 3]).all() and (
                captioned.counted.sum(axis=2) == 4
            ).all()
            assert np.take_along_axis(captioned.counted, captioned.concept[..., None], 2).all()
        else:
            assert (draws >= 0).all()


def test_jitter_moves_pixels_and_boxes_alike(tmp_path):
    pixels = np.zeros((150, 200, 3), np.uint8)
    pixels[40:110, 30:120] = 255
    Image.fromarray(pixels).save(tmp_path / "a.png")
    config, record = settings.load("codet_ovlvis_r50", {}), Record.of("a", tmp_path / "a.png")
    source = Source(config, [record], "box")
    for seed in range(20):
        place = source.place(record, np.random.default_rng(seed))
        rows, columns = np.nonzero(source.view(place, (640, 640)).image[..., 0] > 127)
        box = place.boxes(np.array([[30, 40, 120, 110]]))[0].clip(0, place.size[::-1] * 2)
        np.testing.assert_allclose(
            box, [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], atol=1.5
        )


def test_boxes_alone_need_masks_off(overrides, tmp_path, capsys):
    own = overrides("r50") | {"data.train": "scenes://boxes/10"}
    assert main(["--config=codet_ovlvis_r50", f"--workdir={tmp_path}", *flags(own)]) == 1
    assert "has no masks; set model.mask_channels to 0" in capsys.readouterr().err
