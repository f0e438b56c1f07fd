"""The OV-LVIS model on real photographs, and its concept index at full size."""

import collections
import json
import re
import subprocess
import sys

import pytest

from tests.support import MAIN, run_main, scores, train

pytestmark = pytest.mark.acceptance

NARROW = {
    "model.frozen": "backbone",
    "model.pyramid_channels": 64,
    "model.box_head.width": 128,
    "model.mask_channels": 32,
    "text.weights": "google/owlvit-base-patch32",
    "train.steps": 500,
    "train.batch_size": 1,
    "train.block_size": 2,
    "train.box_stage_side": 288,
    "train.box_stage_warmup": 4,
    "train.jitter": "1,1",
    "train.candidates": 200,
    "train.proposals": 128,
    "train.regions": 64,
    "train.object_slots": 8,
    "optimizer.rate": 0.001,
    "data.long_side": 288,
    "eval.proposals": 64,
    "eval.detections": 30,
}


@pytest.fixture
def eight(real_data, tmp_path):
    """The first eight photographs that have two to six objects."""
    content = json.loads(
        (real_data / "coco/annotations/instances_train2017_with_masks.json").read_text()
    )
    counts = collections.Counter(row["image_id"] for row in content["annotations"])
    ids = sorted(id for id, count in counts.items() if 2 <= count <= 6)[:8]
    content["annotations"] = [row for row in content["annotations"] if row["image_id"] in ids]
    content["images"] = [row for row in content["images"] if row["id"] in ids]
    for row in content["images"]:
        row["file_name"] = str(real_data / "coco/train2017" / row["file_name"])
    (tmp_path / "eight.json").write_text(json.dumps(content))
    return tmp_path / "eight.json"


def test_a_narrow_model_learns_masks(eight, real_data, cache, tmp_path):
    data = {"data.train": eight, "data.eval": eight, "data.cache": cache}
    run = train("codet_ovlvis_r50:box", tmp_path / "run", NARROW | data)
    print({name: round(value, 1) for name, value in scores(run).items() if "/" not in name})
    assert scores(run)["mask_AP50"] > 50
    run_main(
        "eval", f"--workdir={run}", f"--config.data.eval={real_data}/lvis/lvis_val_with_images.json"
    )
    assert {"APr", "APc", "APf", "mask_APr", "mask_APc", "mask_APf"} < scores(run).keys()


def test_three_million_captions():
    command = [sys.executable, MAIN.parent / "benchmarks/concepts.py"]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    print(printed)
    seconds, gibibytes = re.search(r"(\d+) s, .* ([\d.]+) GiB", printed).groups()
    assert int(seconds) < 600 and float(gibibytes) * 2**30 < 4e9
