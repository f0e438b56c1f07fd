"""Whole CoDet runs with real weights."""

import json
import time

import numpy as np
import pytest

from data_prep import split_ovcoco
from tests.acceptance import onnx_scores
from tests.support import assert_trees_close, final_params, logged, losses, run_main, scores, train

pytestmark = pytest.mark.acceptance


@pytest.fixture(scope="module")
def coco(real_data, cache, tmp_path_factory):
    folder, split = real_data / "coco/annotations", tmp_path_factory.mktemp("split")
    sources = [str(folder / f"instances_{name}2017.json") for name in ("train", "val")]
    split_ovcoco.main([*sources, f"--out={split}"])
    return {
        "data.train": split / "instances_train2017_base.json",
        "data.captions": folder / "captions_train2017.json",
        "data.eval": split / "instances_val2017_base_novel.json",
        "data.cache": cache,
    }


def test_the_quick_start_learns_classes_from_captions(tmp_path):
    start, own = time.monotonic(), {"data.cache": tmp_path / "cache"}
    ours = scores(train("configs/codet_quickstart.py", tmp_path / "codet", own))
    seconds = time.monotonic() - start
    box = scores(train("configs/codet_quickstart.py:box", tmp_path / "box", own))
    for name, each in (("codet_quickstart", ours), ("its box variant", box)):
        print(f"{name}: {each['AP50_novel']:.1f} novel and {each['AP50_base']:.1f} base AP50")
    print(f"codet_quickstart: {seconds:.0f} s")
    assert ours["AP50_novel"] >= max(40, box["AP50_novel"] + 20) and seconds < 600


def test_codet_small_on_real_captions(coco, real_data, tmp_path):
    start = time.monotonic()
    found = scores(train("codet_small", tmp_path / "run", coco))
    novel, base, seconds = found["AP50_novel"], found["AP50_base"], time.monotonic() - start
    print(f"codet_small: {novel:.1f} novel and {base:.1f} base AP50, {seconds:.0f} s")
    assert novel > 5 and base > 5
    assert abs(onnx_scores.gap(tmp_path / "run")) < 0.3
    photos = sorted((real_data / "coco/val2017").iterdir())[:8]
    options = f"--workdir={tmp_path / 'run'}", f"--out={tmp_path}", "--vocabulary=a person,red bus"
    run_main("predict", *options, *photos)
    rows = json.loads((tmp_path / "detections.json").read_text())
    assert {row["label"] for row in rows} <= {"a person", "red bus"}
    assert max(row["score"] for row in rows) > 0.3


def test_codet_ovcoco_learns_at_full_width(coco, tmp_path):
    own = {"text.weights": "google/owlvit-base-patch32", "concepts.min_mentions": 10}
    own |= {"train.steps": 12, "train.box_share": 0, "train.batch_size": 2, "train.log_every": 1}
    own |= {"train.short_side": 320, "train.caption_short_side": 160, "train.regions": 64}
    own |= {"optimizer.rate": 0.001, "data.eval": ""}
    lines = logged(train("codet_ovcoco", tmp_path, coco | own))
    for name in ("loss", "loss_cls", "loss_region_word"):
        first, last = np.reshape([line[name] for line in lines], (4, 3)).mean(axis=1)[[0, -1]]
        print(f"codet_ovcoco: mean {name} {first:.2f} in steps 1 to 3, {last:.2f} in 10 to 12")
        assert last < 0.8 * first
    kernel = final_params(tmp_path)["region_head"]["res5"]["2_conv3"]["kernel"]
    assert kernel.shape == (1, 1, 512, 2048)


def test_four_devices_on_real_photographs(coco, tmp_path):
    """With SGD, which is linear in the gradient. Adam's first steps magnify rounding."""
    own = coco | {"precision": "float32", "train.steps": 10, "train.log_every": 1, "data.eval": ""}
    own |= {"optimizer.name": "sgd", "optimizer.rate": 0.02}
    one, four = (train("codet_small", tmp_path / str(n), own, devices=n) for n in (1, 4))
    assert_trees_close(losses(four), losses(one), 1e-4)
    assert_trees_close(final_params(four), final_params(one), 1e-6)
