"""Truth, as tools really write it, scores 100 against itself."""

import json

import numpy as np
import pytest

from ovwsod_jax.data.records import Found
from ovwsod_jax.data.sources import read_dataset
from ovwsod_jax.data.spelling import respelled
from ovwsod_jax.evaluation import scoring
from tests.support import write_image

# Fractional, inverted, empty, and partly outside the image.
BOXES = [(1.5, 2.25, 20.5, 18), (38, 28, 25, 20), (5, 5, 5, 9), (30, -4, 55, 12)]
NAMES = ["Cat", "cat", "cat", "dog"]


def voc():
    objects = "".join(
        f"<object><bndbox><ymax>{d}</ymax><xmax>{c}</xmax><ymin>{b}</ymin><xmin>{a}</xmin></bndbox>"
        f"<name>{name}</name></object>"
        for name, (a, b, c, d) in zip(NAMES, BOXES, strict=True)
    )
    size = "<size><width>0</width><height>999</height></size>"
    files = {"Annotations/a.xml": f"<annotation>{size}{objects}</annotation>"}
    return files | {"Annotations/b.xml": "<annotation/>", "ImageSets/Main/a.txt": "a\nb"}


def coco():
    images = [{"id": id, "file_name": f"JPEGImages/{id}.jpg", "width": 1} for id in "ab"]
    ids = {"Cat": 0, "cat": 7, "dog": 90}
    rows = [
        {"image_id": "a", "category_id": ids[name], "bbox": [a, b, c - a, d - b]}
        for name, (a, b, c, d) in zip(NAMES, BOXES, strict=True)
    ]
    runs = {"size": [30, 40], "counts": [0, 1200]}
    rows.append(rows[0] | {"bbox": [0, 0, 40, 30], "iscrowd": 1, "segmentation": runs})
    names = [{"id": id, "name": name} for name, id in ids.items()]
    return {"a.json": json.dumps({"images": images, "annotations": rows, "categories": names})}


@pytest.mark.parametrize(("layout", "key"), [(voc, "mAP"), (coco, "AP")])
def test_truth_against_itself_and_against_nothing(layout, key, tmp_path):
    for seed, name in enumerate("ab"):
        write_image(tmp_path / f"JPEGImages/{name}.jpg", seed=seed)
    for name, text in layout().items():
        (source := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        source.write_text(text)
    dataset, classes = read_dataset(str(source), tmp_path), ["CAT", "dog"]
    assert dataset.classes == ("cat", "dog")
    dataset = respelled(dataset, classes)
    found = [
        Found(
            own.boxes, np.ones(len(own.names)), np.array(list(map(classes.index, own.names)), int)
        )
        for own in scoring.objects_of(dataset, dataset.records)
    ]
    assert scoring.precision(dataset, found, classes, "voc07", True)[key] == pytest.approx(100)
    assert scoring.precision(dataset, [found[1]] * 2, classes, "voc07", True)[key] == 0
