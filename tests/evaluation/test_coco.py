import json
import re

import numpy as np
import pytest

from ovwsod_jax.data import coco as files
from ovwsod_jax.data.records import Found, Objects
from ovwsod_jax.evaluation import coco, scoring


def test_the_published_scores_of_the_example_results(real_data):
    folder = real_data / "eval/coco"
    content = files.read_json(folder / "instances_val2014_100.json")
    entries, classes = files.parse(content, folder)
    images, categories = (sorted(row["id"] for row in content[k]) for k in ("images", "categories"))
    results = json.loads((folder / "instances_val2014_fakebbox100_results.json").read_text())
    found = []
    for image in images:
        own = [row for row in results if row["image_id"] == image]
        boxes = np.reshape([row["bbox"] for row in own], (-1, 4))
        boxes[:, 2:] += boxes[:, :2]
        labels = np.array([categories.index(row["category_id"]) for row in own], int)
        found.append(Found(boxes, np.array([row["score"] for row in own]), labels))
    scores = coco.score(found, [entry.objects for entry in entries], classes)
    text = (folder / "val2014_fake_eval_res.txt").read_text().partition("type=bbox")[2]
    published = re.findall(r"\] = (\S+)", text)[:12]
    assert [f"{value / 100:.3f}" for value in list(scores.values())[:12]] == published


def test_base_and_novel():
    boxes = np.array([[0, 0, 10, 10], [20, 20, 40, 40], [50, 50, 60, 60]], float)
    truth = [Objects(boxes, ("cat", "dog", "a/b"), np.zeros(3, bool))]
    classes, nothing = ["unused", "cat", "dog", "a/b"], np.zeros(0, int)
    scores = coco.score([Found(boxes[:2], np.ones(2), np.array([1, 2]))], truth, classes)
    assert scores["AP50"] == pytest.approx(200 / 3) and "AP50/unused" not in scores
    means = scoring.base_and_novel(scores, ["Cat", "unused"])
    assert means == pytest.approx({"AP50_base": 100, "AP50_novel": 50})
    assert coco.score([Found(boxes[:0], nothing, nothing)], truth, classes)["AP"] == 0
