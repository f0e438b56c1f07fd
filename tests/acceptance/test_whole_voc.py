"""From the tags of all of VOC2007 to both detectors, from an empty cache."""

import os
import statistics
import time
import timeit
from pathlib import Path

import pytest

from ovwsod_jax import Detector
from tests.support import command, run_main, scores

pytestmark = pytest.mark.acceptance


def seconds_an_image(workdir, photos):
    file = workdir / "model.onnx"
    run_main("export", f"--workdir={workdir}", f"--out={file}")
    detector = Detector.load(file)
    return statistics.median(timeit.timeit(lambda p=p: detector(p), number=1) for p in photos)


def test_both_stages(tmp_path):
    if "OVWSOD_VOC2007" not in os.environ:
        pytest.skip("OVWSOD_VOC2007 names no folder with all of VOC2007")
    root, run = Path(os.environ["OVWSOD_VOC2007"]).absolute(), tmp_path / "run"
    lists = {"data.train": "trainval.txt", "data.eval": "test.txt"}
    own = {field: root / "ImageSets/Main" / name for field, name in lists.items()}
    own |= {"data.cache": tmp_path / "cache", "train.steps": 2000, "eval.corloc": False}
    minutes = []
    for more in ([], ["--then=codet_student", "--then.train.steps=2000"]):
        start = time.monotonic()
        run_main(*command(run, own, "dance_small"), *more)
        minutes.append((time.monotonic() - start) / 60)
    first, second = scores(run)["mAP"], scores(run / "student")["mAP"]
    seconds = seconds_an_image(run / "student", sorted(root.glob("JPEGImages/*.jpg"))[:40])
    print(f"{first:.1f} and {second:.1f} mAP in {minutes} minutes; ONNX {seconds:.2f} s an image")
    assert first >= 62 and second >= first - 1
    assert minutes[0] < 150 and minutes[1] < 90 and seconds < 0.4
