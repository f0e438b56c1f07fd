import json

import numpy as np
import pytest

from ovwsod_jax.data.sources import read_dataset
from ovwsod_jax.errors import UserError
from tests.support import write_image

IMAGES = [{"id": 10, "file_name": "b.jpg"}, {"id": 9, "file_name": "a.jpg"}]
CATEGORIES = [{"id": 7, "name": "cat"}, {"id": 0, "name": "hot dog"}, {"id": 8, "name": "bus"}]
CAT = {"image_id": "9", "category_id": 7, "bbox": [1, 2, 3.5, 4]}


@pytest.fixture
def tmp_path(tmp_path):
    """A level down, since the reader also looks beside it, where other tests leave images."""
    return tmp_path / "data"


@pytest.fixture
def read(tmp_path):
    def read(name="annotations/instances_val2017.json", folder="val2017", **content):
        for i, image in enumerate(("a.jpg", "b.jpg")):
            write_image(tmp_path / folder / image, seed=i)
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps({"images": IMAGES} | content), "utf-8-sig")
        return read_dataset(str(tmp_path / name), tmp_path)

    return read


def test_instances(read):
    crowd = {"image_id": 9, "category_id": 8, "bbox": [9, 9, -2, 2], "iscrowd": 1, "area": 3}
    dataset = read(categories=CATEGORIES, annotations=[CAT, crowd, CAT | {"category_id": 0}])
    assert [(r.id, r.tags) for r in dataset.records] == [("a", ("cat", "hot dog")), ("b", ())]
    assert (dataset.vocabulary, dataset.classes) == (("hot dog", "cat", "bus"), ("hot dog", "cat"))
    boxes, names, crowds, areas, _ = dataset.read_objects(dataset.records[0])
    np.testing.assert_array_equal(boxes[:2], [[1, 2, 4.5, 6], [7, 9, 9, 11]])
    assert (names[1], crowds.tolist(), areas.tolist()) == ("bus", [0, 1, 0], [14, 3, 14])
    assert dataset.read_objects(dataset.records[1]).boxes.shape == (0, 4)


def test_captions(read):
    texts = [" A cat.\n", "", "Another  one"]
    dataset = read(annotations=[{"image_id": 10, "caption": text} for text in texts])
    assert [r.captions for r in dataset.records] == [(), ("A cat.", "Another one")]
    assert dataset.read_objects is None


def test_the_authors_caption_tags(read):
    images = [IMAGES[0] | {"captions": ["x", "y"], "pos_category_ids": [7, 0, 7]}]
    (record,) = read(images=images, categories=CATEGORIES, annotations=[]).records
    assert (record.captions, record.mentions) == (("x", "y"), ("cat", "hot dog", "cat"))


@pytest.mark.parametrize(
    ("name", "folder"),
    [
        ("annotations/captions_train2017_tags_634_allcaps.json", "train2017"),
        ("annotations/instances_val.json", "images/val"),
        ("valid/_annotations.coco.json", "valid"),
        ("annotations/default.json", "images"),
        ("labels.json", "photos"),
    ],
)
def test_where_images_lie(read, tmp_path, name, folder):
    if folder != "photos":
        write_image(tmp_path / "train/a.jpg")
    assert read(name, folder).records[0].path == tmp_path / folder / "a.jpg"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"images": None}, "not a COCO file"),
        ({"images": []}, "lists no images"),
        ({"images": IMAGES * 2}, "images: two have the same id"),
        ({"images": [*IMAGES, {"id": 1, "file_name": "a.jpg"}]}, "an image twice, such as a.jpg"),
        ({"categories": [{"id": 4, "name": " "}]}, "categories: the one with the id 4 has no name"),
        ({"images": [{"id": 1}]}, "image 1: the field 'file_name' is missing"),
        ({"images": [{"id": 1, "file_name": "c.jpg"}]}, "there is no image c.jpg"),
        ({"annotations": [CAT | {"image_id": 3}]}, "annotation 1: no image has the id 3"),
        ({"annotations": [CAT, CAT | {"category_id": 3}]}, "annotation 2: no category has"),
        ({"annotations": [CAT | {"bbox": [1, 2, 3]}]}, "not four numbers"),
    ],
)
def test_mistakes_are_named(read, content, message):
    with pytest.raises(UserError, match=message):
        read(**{"categories": CATEGORIES} | content)
