"""Whole runs with real weights, from an empty cache."""

import json
import subprocess
import sys
import time

import numpy as np
import pytest

from tests.acceptance import onnx_scores
from tests.support import MAIN, assert_trees_close, final_params, logged, losses, scores, train

pytestmark = pytest.mark.acceptance


def test_make_demo_in_a_fresh_clone(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    for name in ("MAKEFLAGS", "VENV"):
        monkeypatch.delenv(name, raising=False)
    subprocess.run(["git", "clone", "-q", MAIN.parent, tmp_path / "clone"], check=True)
    start = time.monotonic()
    output = subprocess.check_output(["make", "demo"], cwd=tmp_path / "clone", text=True)
    seconds, score = time.monotonic() - start, float(output.split("test mAP: ")[1].split()[0])
    print(f"make demo: {score} mAP in {seconds:.0f} s")
    assert score >= 70 and seconds < 600
    assert list((tmp_path / "clone" / output.split("pictures: ")[1].split()[0]).glob("*.jpg"))


def test_dance_small_on_voc(voc_lists, tmp_path):
    data = {"data.train": voc_lists / "trainval.txt", "data.eval": voc_lists / "test.txt"}
    start = time.monotonic()
    workdir = train("dance_small", tmp_path / "run", data | {"data.cache": tmp_path / "cache"})
    seconds, found = time.monotonic() - start, scores(workdir)
    print(f"dance_small: {found['mAP']:.1f} mAP, {found['CorLoc']:.1f} CorLoc, {seconds:.0f} s")
    assert found["mAP"] >= 55 and seconds < 25 * 60
    assert abs(onnx_scores.gap(workdir)) < 0.3


def test_dance_voc07_learns_at_full_width(voc_lists, cache, tmp_path):
    overrides = {"data.train": voc_lists / "trainval.txt", "data.eval": "", "data.cache": cache}
    overrides |= {"train.steps": 20, "train.batch_size": 2, "train.short_sides": 320}
    lines = logged(train("dance_voc07", tmp_path, overrides | {"train.log_every": 1}))
    first, last = np.reshape([line["loss"] for line in lines], (4, 5)).mean(axis=1)[[0, -1]]
    print(f"dance_voc07: mean loss {first:.2f} in steps 1 to 5, {last:.2f} in 16 to 20")
    assert last < 0.8 * first
    assert final_params(tmp_path)["box_head"]["fc1"]["kernel"].shape == (25088, 4096)


@pytest.mark.parametrize("config", ["dance_small", "dance_voc07"])
def test_four_devices_on_real_photographs(config, voc_lists, cache, tmp_path):
    overrides = {"data.train": voc_lists / "trainval.txt", "data.eval": "", "data.cache": cache}
    overrides |= {"precision": "float32", "train.steps": 10, "train.log_every": 1}
    if config == "dance_voc07":
        overrides |= {"train.batch_size": 4, "train.short_sides": 160, "proposals.limit": 256}
    one, four = (train(config, tmp_path / str(n), overrides, devices=n) for n in (1, 4))
    assert_trees_close(losses(four), losses(one), 1e-4)
    assert_trees_close(final_params(four), final_params(one), 1e-4)


def test_the_heads_compared(voc_lists, cache, tmp_path):
    own = {"data.train": voc_lists / "train.txt", "data.eval": voc_lists / "val.txt"}
    own |= {"data.cache": cache, "train.steps": 600, "eval.corloc": False}
    found = {}
    for head in ("wsddn", "oicr", "hgps", "hgps_wsbdn", "dance"):
        found[head] = scores(train(f"dance_small:{head}", tmp_path / head, own))["mAP"]
        print(f"dance_small:{head}: {found[head]:.1f} mAP")
    assert found["dance"] > max(found["wsddn"], found["oicr"])


def test_never_slower_than_pytorch(tmp_path):
    script = MAIN.parent / "benchmarks/run.py"
    subprocess.run([sys.executable, script, f"--json={tmp_path / 'rows.json'}"], check=True)
    rows = json.loads((tmp_path / "rows.json").read_text())
    assert len(rows) == 12
    assert [row["name"] for row in rows if row["ours_s"] > row["baseline_s"]] == []


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_package_without_pins(source, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    address = f"git+{MAIN.parent.as_uri()}"
    if source == "wheel":
        pip = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, MAIN.parent]
        subprocess.run(pip, check=True)
        address = next(tmp_path.glob("*.whl")).as_uri()
    (empty := tmp_path / "empty").mkdir()
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)

    def run(program, *arguments):
        line = [tmp_path / "venv/bin" / program, *arguments]
        return subprocess.check_output(line, cwd=empty, text=True)

    run("pip", "install", "-q", address)
    output = run("ovwsod", "train", "--config=dance_quickstart", "--workdir=run")
    assert float(output.split("test mAP: ")[1].split()[0]) >= 70
    photo = next(tmp_path.glob("cache/**/test00000.jpg"))
    run("ovwsod", "predict", "--workdir=run", "--out=found", photo)
    assert json.loads((empty / "found/detections.json").read_text())[0]["score"] > 0.5
    print(run("ovwsod", "export", "--workdir=run", "--out=model.onnx"))
