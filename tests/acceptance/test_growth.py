"""Every command at two sizes: time grows in step, and memory hardly."""

import os
import subprocess
import sys
import time

import numpy as np
import pytest

from ovwsod_jax.data.records import Found, Objects
from ovwsod_jax.data.sources import read_dataset
from ovwsod_jax.evaluation import coco, voc
from tests.support import MAIN, flags, random_boxes, under, write_image, write_pth

pytestmark = pytest.mark.acceptance
DETECT = "import sys, ovwsod_jax; ovwsod_jax.Detector.load(sys.argv[1])(sys.argv[2:])"
TWICE = """import sys, timeit, ovwsod_jax
detector = ovwsod_jax.Detector.load(sys.argv[1])
print(*timeit.repeat(lambda: detector(sys.argv[2]), repeat=2, number=1))"""


def measure(*arguments, program=(MAIN,)):
    """Seconds, and the peak memory in MB."""
    start, process = time.monotonic(), subprocess.Popen([sys.executable, *program, *arguments])
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.monotonic() - start, usage.ru_maxrss / 1024


def timed(function, *arguments):
    start = time.monotonic()
    function(*arguments)
    return time.monotonic() - start


def test_ten_times_the_images(tmp_path):
    figures = []
    for count in (40, 400):
        table, run = read_dataset(f"scenes://train/{count}", tmp_path), tmp_path / str(count)
        own = {"data.train": table.source, "data.eval": "", "data.cache": f"{run}cache"}
        line = ["--config=dance_quickstart", *flags(own | {"train.steps": count})]
        test = read_dataset(f"scenes://test/{count // 4}", tmp_path)
        photos, model = [record.file for record in test.records], f"{run}.onnx"
        row = {
            "prepare": measure("prepare", *line),
            "train": measure("train", *line, f"--workdir={run}"),
            "eval": measure("eval", f"--workdir={run}", f"--config.data.eval={test.source}"),
            "predict": measure("predict", f"--workdir={run}", f"--out={run}found", *photos),
            "export": measure("export", f"--workdir={run}", f"--out={model}"),
            "predict ONNX": measure("predict", f"--model={model}", f"--out={run}found", *photos),
            "Detector": measure(run, *photos, program=("-c", DETECT)),
            "check": measure("check", *line),
        }
        print(count, {name: f"{s:.1f} s, {memory:.0f} MB" for name, (s, memory) in row.items()})
        figures.append(list(row.values()))
    assert (np.divide(figures[1], figures[0]) < (11, 1.3)).all()


@pytest.mark.parametrize("model", ["ovcoco_r50", "ovlvis_r50", "ovlvis_swinb", "ovlvis_eva02l"])
def test_a_full_model_is_imported_and_detects(model, reference, tmp_path):
    layout, rng = under(reference("codet/checkpoint_layout"), f"{model}/"), np.random.default_rng(0)
    tensors = {
        str(name): rng.random(shape[shape >= 0], np.float32) * np.float32(0.01)
        - 0.005
        + ("var" in name)
        for name, shape in zip(layout["names"], layout["shapes"], strict=True)
    }
    file, run = write_pth(tmp_path / "model.pth", {"model": tensors}), tmp_path / "run"
    config = (
        f"--config=codet_{model}".replace("coco_r50", "coco"),
        f"--config.data.cache={tmp_path}",
    )
    importing, _ = measure("import", *config, f"--checkpoint={file}", f"--workdir={run}")
    # This process has four devices, and each would run the image.
    photo = write_image(tmp_path / "a.jpg", (480, 640))
    printed = subprocess.check_output([sys.executable, "-c", TWICE, run, photo])
    first, second = map(float, printed.split())
    print(f"{model}, {file.stat().st_size / 1e6:.0f} MB: import {importing:.1f} s,", end=" ")
    print(f"the first image {first:.1f} s, the second {second:.1f} s")
    assert importing < 60 and first - second < 60


@pytest.mark.parametrize("count", [500, 5000])
def test_scoring_takes_seconds(count):
    rng, classes, found, truth = np.random.default_rng(0), list(map(str, range(80))), [], []
    for _ in range(count):
        boxes, labels = random_boxes(rng, 7, 480, 640), rng.integers(80, size=7)
        truth.append(Objects(boxes, tuple(map(str, labels)), np.zeros(7, bool)))
        near = np.resize(boxes, (100, 4)) + rng.uniform(0, 9, (100, 4)) * (-1, -1, 1, 1)
        labels = np.append(np.resize(labels, 50), rng.integers(80, size=50))
        found.append(Found(near, np.sort(rng.random(100))[::-1], labels))
    seconds = [timed(rules.score, found, truth, classes) for rules in (voc, coco)]
    print("{} images: VOC {:.1f} s, COCO {:.1f} s".format(count, *seconds))
    assert max(seconds) < 20
