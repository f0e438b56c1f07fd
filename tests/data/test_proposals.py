import os
import pickle

import numpy as np
import pytest
import scipy.io

from ovwsod_jax.data.images import read_image
from ovwsod_jax.data.parallel import prefetch
from ovwsod_jax.data.proposal_files import open_proposals
from ovwsod_jax.data.proposals import selective_search, sliding_windows
from ovwsod_jax.data.records import Dataset, Record
from ovwsod_jax.data.sources import read_dataset
from ovwsod_jax.errors import UserError
from ovwsod_jax.ops.host_boxes import iou
from ovwsod_jax.pickles import read_pickle
from tests import support

# 1-based (y1, x1, y2, x2): one inside, one over the edge and one outside an image of 20 x 30.
MATLAB = np.array([[1, 2, 10, 12], [5, 5, 99, 99], [40, 40, 50, 50]], np.uint16)
EXPECTED = [[1, 0, 12, 10], [4, 4, 30, 20]]


def read(path):
    records = tuple(Record(id, path, (20, 30), id) for id in ("7", "8"))
    return open_proposals(path, Dataset(path, records))(records[1])


def search(image):
    return selective_search(image, long_side=128, scale=50, quality=False)


def test_selective_search_finds_objects_and_repeats_in_threads(cache):
    dataset = read_dataset("scenes://test/5", cache)
    images = [read_image(record.path) for record in dataset.records]
    for record, image, found in zip(
        dataset.records, images, prefetch(search, images, 4), strict=True
    ):
        np.testing.assert_array_equal(found.boxes, search(image).boxes)
        assert (
            iou(dataset.read_objects(record).boxes[:, None], found.boxes).max(axis=1) > 0.5
        ).all()


@pytest.mark.parametrize("size", [(1, 1), (2, 900)])
def test_selective_search_always_offers_the_whole_image(size):
    assert search(np.zeros((*size, 3), np.uint8)).boxes[0].tolist() == [0, 0, *size[::-1]]


def test_mcg_folder(tmp_path):
    with pytest.raises(UserError, match=r"has no 8\.mat"):
        read(tmp_path)
    scipy.io.savemat(tmp_path / "8.mat", {"boxes": MATLAB, "scores": [[0.25], [0.5], [1]]})
    assert read(tmp_path).boxes.tolist() == EXPECTED
    assert read(tmp_path).objectness.tolist() == [0.25, 0.5]


def test_selective_search_cells(tmp_path):
    cells, path = np.empty(2, object), tmp_path / "ss.mat"
    cells[:] = MATLAB[:1], MATLAB
    scipy.io.savemat(path, {"boxes": cells})
    assert read(path).boxes.tolist() == EXPECTED
    assert read(path).objectness.tolist() == [1, 1]
    scipy.io.savemat(path, {"boxes": cells, "images": np.array(["8", "7"], object)})
    assert read(path).boxes.tolist() == EXPECTED[:1]
    scipy.io.savemat(path, {"boxes": cells[:1]})
    with pytest.raises(UserError, match="boxes for 1 images, not 2"):
        read(path)


def test_real_fast_rcnn_files(real_data, voc_lists):
    dataset = read_dataset(str(voc_lists / "test.txt"), real_data)
    record = next(record for record in dataset.records if record.id == "000004")
    boxes = open_proposals(real_data / "eval/proposals", dataset)(record).boxes
    assert len(boxes) == 2888
    assert (iou(dataset.read_objects(record).boxes[:, None], boxes).max(axis=1) > 0.5).all()


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("names", [("ids", "objectness_logits"), ("indexes", "scores")])
def test_the_authors_pickle(tmp_path, protocol, names):
    content = {
        names[0]: [np.int64(8)],
        names[1]: [np.array([1, 0.5, 0.25], np.float32)],
        "boxes": [np.array([[3, 3, 3, 9], *EXPECTED])],
        "bbox_mode": 0,
        "clusters": [
            [{"category_id": c, "proposal_ids": np.array(i)} for c, i in ((1, []), (4, [2]))]
        ],
    }
    (tmp_path / "p.pkl").write_bytes(pickle.dumps(content, protocol))
    found = read(tmp_path / "p.pkl")
    assert [field.tolist() for field in found] == [EXPECTED, [0.5, 0.25], [4], [[False, True]]]


def test_a_pickle_cannot_run_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "p.pkl").write_bytes(pickle.dumps({"ids": MakesAFolder()}))
    with pytest.raises(UserError, match=r"would run \w+\.mkdir"):
        read_pickle(tmp_path / "p.pkl")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("size", [(375, 500), (4000, 3000), (1, 1), (2, 900)])
def test_windows_lie_in_the_image_and_come_near_any_large_box(size):
    boxes = sliding_windows(size).boxes
    assert boxes[0].tolist() == [0, 0, *size[::-1]] and len(boxes) < 3000
    assert (boxes >= 0).all() and (boxes <= boxes[0, 2:].tolist() * 2).all()
    wanted = support.random_boxes(np.random.default_rng(0), 300, *size)
    wanted = wanted[(wanted[:, 2:] - wanted[:, :2]).min(axis=1) > max(0.15 * max(size), 9)]
    assert (iou(wanted[:, None], boxes).max(axis=1) > 0.35).all()
