"""From tags to a detector that needs no proposals."""

import json
import re
import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest

from ovwsod_jax import settings
from ovwsod_jax.cli import main
from ovwsod_jax.codet import examples, regions, rpn
from ovwsod_jax.codet import training_sets as codet
from ovwsod_jax.data import packs, pseudo_boxes
from ovwsod_jax.data.records import Found
from ovwsod_jax.data.sources import read_dataset
from tests.support import assert_trees_close, command, final_params, flags, logged, scores

FOUND = Found(
    np.array([[0, 0, 40, 40], [0, 0, 9, 9], [5, 5, 20, 20], [50, 0, 70, 20], [0, 50, 9, 60]] * 2)[
        :8
    ],
    np.array([0.9, 0.5, 0.85, 0.8, 0.5, 0.5, 0.4, 0.1]),
    np.array([0, 1, 0, 0, 0, 0, 2, 0]),
)


@pytest.mark.parametrize("packed", [False, True])
def test_sure_and_doubtful_boxes_reach_the_second_stage(packed, cache, tmp_path):
    dataset = read_dataset("scenes://train/14", cache)
    first, second = dataset.records[:2]
    dataset = replace(dataset, records=(replace(first, tags=("a", "c")), replace(second, tags=())))
    if packed:
        packs.write_pack(dataset, tmp_path / "tags.array_record")
        dataset = read_dataset(str(tmp_path / "tags.array_record"), cache)
    path = pseudo_boxes.path_of(dataset, tmp_path)
    pseudo_boxes.write(path, dataset, [FOUND], ("a", "b", "c"))
    config = settings.load("codet_student", {"data.train": str(path), "data.cache": str(cache)})
    boxed = codet.read(config).splits["train"]
    objects, nothing = map(boxed.read_objects, boxed.records)
    assert objects.names == ("a", "a", "a", "a", "c") and not nothing.names
    assert objects.boxes.tolist() == FOUND.boxes[[0, 2, 3, 4, 6]].tolist()
    assert objects.difficult.tolist() == [False, True, False, True, False]


def test_what_overlaps_an_ignored_box_is_not_background():
    boxes = np.float32([[0, 0, 10, 10], [20, 0, 30, 10], [21, 0, 30, 11], [40, 0, 50, 10]])
    truth, valid = examples.make_truth(boxes[:1], [0], 2, None, boxes[1:2]), np.ones(4, bool)
    positive, negative = rpn.label(rpn.Anchors(boxes, valid, None, None), truth)
    assert (np.flatnonzero(positive).tolist(), np.flatnonzero(negative).tolist()) == ([0], [3])
    proposals, stage = rpn.Proposals(boxes, None, valid), regions.Stage(0.5, (1, 1))
    drawn = regions.sample_regions(jax.random.key(0), proposals, truth, 6, stage)
    assert drawn.boxes[drawn.valid & (drawn.labels < 0)].tolist() == [boxes[3].tolist()]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--then.train.steps=2"], "needs a second stage"),
        (["--then=dance_small"], "needs a config that learns from boxes"),
        (["--then=codet_student", "--then.train.step=2"], "did you mean train.steps"),
        (["--then=codet_student", "--then.train.regions=1"], "must be at least 4"),
        (["--then=codet_student", "--then.train.box_share=0.5"], "--then.data.captions"),
    ],
)
def test_a_mistake_in_the_second_stage_stops_the_first(more, message, tiny, tmp_path, capsys):
    assert main([*command(tmp_path, tiny), *more]) == 1
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.mark.integration
def test_one_command_reads_no_box_and_captions_can_follow(tiny, tiny_codet, cache, tmp_path):
    own = {k: v for k, v in tiny_codet.items() if k not in ("data.train", "data.eval")}
    later = [f"--then.{k}={v}" for k, v in (own | {"train.box_share": 1}).items()]
    rng, source = np.random.default_rng(0), read_dataset("scenes://val/8", cache).source
    for name in ("true", "scrambled"):
        root = shutil.copytree(source.parents[2], tmp_path / name)
        for file in (root / "Annotations").iterdir() if name == "scrambled" else ():
            file.write_text(re.sub(r"\d+", lambda _: str(rng.integers(1, 99)), file.read_text()))
        first = command(root / "run", tiny | {"data.train": root / "ImageSets/Main/val.txt"})
        assert main([*first, "--then=codet_student", *later]) == 0
    student = tmp_path / "true/run/student"
    assert_trees_close(final_params(root / "run/student"), final_params(student), 0)
    assert "mAP" in scores(student) and len(logged(student)) == 10

    own |= {"data.train": student.parent / "pseudo_boxes.json", "train.start_workdir": student}
    own |= {"train.box_share": 0, "train.steps": 2, "concepts.names": "ball,star,tile,comet"}
    assert main(["--config=codet_student", f"--workdir={tmp_path / 'words'}", *flags(own)]) == 0
    assert "comet" in json.loads((tmp_path / "words/config.json").read_text())["classes"]
