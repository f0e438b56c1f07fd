import tarfile

import numpy as np
import pytest

from ovwsod_jax.data.records import Found, Objects
from ovwsod_jax.data.voc import read_voc
from ovwsod_jax.evaluation import voc


@pytest.mark.reference
def test_matches_the_authors(reference, tmp_path):
    v = reference("dance/voc_eval")
    classes, ids = v["class_names"].tolist(), v["image_ids"].tolist()
    found, truth = [], []
    for i in range(len(ids)):
        ours, theirs = v["det_image"] == i, v["gt_image"] == i
        found.append(Found(*(v[f"det_{name}"][ours] for name in ("boxes", "scores", "class"))))
        names = tuple(classes[c] for c in v["gt_class"][theirs])
        boxes, difficult = v["gt_boxes"][theirs] - (1, 1, 0, 0), v["gt_difficult"][theirs]
        truth.append(Objects(boxes, names, difficult.astype(bool)))

    scores = voc.score(found, truth, classes)
    np.testing.assert_allclose(voc.THRESHOLDS, v["iou_thresholds"])
    for ours, theirs in {"voc07": "ap_2007", "voc12": "ap_2012", "corloc": "corloc"}.items():
        by_class = {name: getattr(scores[name], ours) for name in classes}
        np.testing.assert_allclose(list(by_class.values()), v[theirs], rtol=0, atol=1e-9)
        summary = voc.summarise("m", by_class)
        means = [summary[name] for name in ("m50_95", "m", "m75")]
        np.testing.assert_allclose(means, v[f"summary_{theirs}"], rtol=0, atol=1e-9)

    voc.write_results(tmp_path, "VOC2012", "test", ids, found, classes)
    with tarfile.open(tmp_path / "results.tar.gz") as archive:
        text = archive.extractfile(f"results/VOC2012/Main/comp3_det_test_{classes[0]}.txt").read()
    assert text.decode().splitlines() == [line.strip() for line in v["lines_class0"]]


def test_truth_scores_100_and_nothing_scores_0():
    boxes = np.array([[0.0, 0, 10, 10], [20, 20, 40, 40]])
    truth = [Objects(boxes, ("cat", "dog"), np.array([False, True]))]
    scores = voc.score([Found(boxes, np.ones(2), np.arange(2))], truth, ["cat", "dog", "eel"])
    assert list(scores) == ["cat"]
    np.testing.assert_allclose(scores["cat"], 100)
    nothing = Found(np.zeros((0, 4)), np.zeros(0), np.zeros(0, int))
    assert not np.any(voc.score([nothing], truth, ["cat"])["cat"])


def test_unrounded_scores_break_the_ties_that_rounding_makes():
    truth = [Objects(np.array([[0.0, 0, 10, 10]]), ("cat",), np.array([False]))]
    boxes = np.array([[50.0, 50, 60, 60], [0, 0, 10, 10]])
    found = [Found(boxes, np.array([1e-4, 2e-4]), np.zeros(2, int))]
    assert voc.score(found, truth, ["cat"])["cat"].voc12[0] == 50
    assert voc.score(found, truth, ["cat"], rounded=False)["cat"].voc12[0] == 100


def test_a_class_name_cannot_leave_the_folder(tmp_path):
    found = [Found(np.ones((1, 4)), np.ones(1), np.zeros(1, int))]
    voc.write_results(
        tmp_path, "VOC2007", "test", ["a"], found, ["../cat/dog", "猫" * 60, "猫" * 61]
    )
    assert len(list((tmp_path / "results/VOC2007/Main").glob("*.txt"))) == 3


def test_real_detections(real_data, voc_lists):
    dataset = read_voc(voc_lists / "test.txt")
    rows = {record.id: [] for record in dataset.records}
    for label, name in enumerate(dataset.classes):
        for line in (real_data / f"eval/voc/comp4_det_test_{name}.txt").read_text().splitlines():
            id, *values = line.split()
            rows[id].append([*map(float, values), label])
    tables = (np.reshape(each, (-1, 6)) for each in rows.values())
    found = [Found(t[:, 1:5] - (1, 1, 0, 0), t[:, 0], t[:, 5]) for t in tables]
    truth = [dataset.read_objects(record) for record in dataset.records]
    scores = voc.score(found, truth, dataset.classes, rounded=False)
    assert np.mean([each.voc07[0] for each in scores.values()]) == pytest.approx(68.3, abs=0.05)
