"""A folder or a spreadsheet in; a report and labels out."""

import json
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from ovwsod_jax.cli import main
from ovwsod_jax.data.records import Dataset, Found, Objects, Record
from ovwsod_jax.data.sources import read_dataset
from ovwsod_jax.report import cases
from tests.support import assert_trees_close, command, final_params, write_image

pytestmark = pytest.mark.integration
ODD = '<img src=x onerror="alert(1)">&amp'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data + "\n"

    def assert_self_contained(self):
        assert all(own.get("src", "data:").startswith("data:") for _, own in self.tags)
        assert not any(tag == "script" or "onerror" in own for tag, own in self.tags)


@pytest.fixture(scope="module")
def run(tiny, cache, tmp_path_factory):
    """Trained on class folders, with no boxes to evaluate on."""
    root = tmp_path_factory.mktemp("own")
    for record in read_dataset(tiny["data.train"], cache).records:
        for tag in record.tags:
            (folder := root / "photos" / tag.replace("star", ODD)).mkdir(
                parents=True, exist_ok=True
            )
            shutil.copy(record.path, folder / f"{ODD}{record.path.name}")
    (folder / "cut.jpg").write_bytes(record.path.read_bytes()[:3000])
    write_image(folder / "dot.png", (1, 1))
    write_image(folder / "panorama.png", (20, 4000))
    Image.open(record.path).resize((8200, 6150), Image.Resampling.NEAREST).save(
        folder / "50 MP.jpg"
    )
    own = {"data.train": root / "photos", "data.eval": "", "eval.report_images": 8}
    assert main(command(root / "run", tiny | own | {"train.cluster_slots": 1})) == 0
    return root / "run"


def test_the_report_of_a_run_without_boxes(run):
    page = Page(run / "report.html")
    page.assert_self_contained()
    expected = [f"{ODD}\n", "cut.jpg: ", "Fewer than 20 training images", "train.cluster_slots"]
    expected += ["loss_cls_r1", "What it learnt from", "Best detections", "but not tagged so"]
    assert [text for text in expected if text not in page.text] == []


def test_the_report_of_codet(tiny_codet, tmp_path):
    own = {"eval.report_images": 8, "train.steps": 4, "train.box_share": 0, "eval.cover_images": 0}
    assert main(command(tmp_path, tiny_codet | own, "codet_quickstart")) == 0
    page = Page(tmp_path / "report.html")
    page.assert_self_contained()
    expected = ["AP50_novel", "captions images", "share 0.", "precision by recall", "Worst errors"]
    assert [text for text in expected if text not in page.text] == []


def test_errors_are_told_apart():
    truth = Objects(np.array([[0, 0, 10, 10], [50, 50, 90, 90.0]]), ("a", "a"), np.zeros(2, bool))
    boxes = np.array([[0, 0, 10, 10], [0, 0, 10, 9], [0, 0, 10, 30], [20, 20, 30, 30.0]])
    found = Found(boxes, np.array([0.9, 0.8, 0.7, 0.6]), np.zeros(4, int))
    dataset = Dataset(None, (Record("x", "x.jpg", (99, 99), "x"),), lambda _: truth)
    best, errors, curve = cases.by_boxes(dataset, [found], ["a"])["a"]
    captions = ["0.90", "0.80, a second box", "0.70, ill placed", "0.60, not there", "missed"]
    assert [figure.caption for figure in (*best, *errors)] == captions
    np.testing.assert_allclose(curve, [[0.5] * 4, [1, 1 / 2, 1 / 3, 1 / 4]])


def test_labels_for_other_tools(run, cache, tmp_path, capsys):
    photos = tmp_path / "photos"
    for seed, name in enumerate(["x/a.png", "y/a.png"]):
        write_image(photos / name, (60, 90), seed)
    line = ["predict", f"--workdir={run}", f"--out={photos}", "--format=coco", "--format=yolo"]
    assert main([*line, "--threshold=0", str(photos)]) == 0
    rows = json.loads((photos / "detections.json").read_text())
    wanted = [row for row in rows if row["file"].endswith("y/a.png")]
    boxes, names = [row["box"] for row in wanted], [row["label"] for row in wanted]

    assert len(COCO(photos / "detections.coco.json").anns) == len(rows)
    dataset = read_dataset(str(photos / "detections.coco.json"), cache)
    objects = dataset.read_objects(dataset.records[1])
    assert list(objects.names) == names
    np.testing.assert_allclose(objects.boxes, boxes, atol=0.02)
    yolo, classes = (
        np.loadtxt(photos / "yolo/labels/y/a.txt"),
        (photos / "yolo/classes.txt").read_text(),
    )
    assert [classes.splitlines()[int(label)] for label in yolo[:, 0]] == names
    corners = np.hstack([yolo[:, 1:3] - yolo[:, 3:] / 2, yolo[:, 1:3] + yolo[:, 3:] / 2])
    np.testing.assert_allclose(corners * (90, 60, 90, 60), boxes, atol=0.02)

    assert main([*line, "--threshold=1", str(photos)]) == 0
    assert (photos / "yolo/labels/x/a.txt").read_text() == ""
    write_image(photos / "x/a.jpg")
    assert main([*line, str(photos)]) == 1 and "would share" in capsys.readouterr().err


@pytest.mark.parametrize("count", [24, pytest.param(640, marks=pytest.mark.acceptance)])
def test_a_spreadsheet_trains_the_same_model_as_the_voc_list(
    count, voc_lists, tiny, cache, tmp_path
):
    for name in ("JPEGImages", "Annotations"):
        (tmp_path / name).symlink_to(voc_lists.parents[1] / name)
    (listed := tmp_path / "ImageSets/Main/some.txt").parent.mkdir(parents=True)
    listed.write_text("\n".join((voc_lists / "trainval.txt").read_text().split()[:count]))
    rows = ["\ufeffMy photographs;", ";", "Image; TAGS"]
    for i, record in enumerate(read_dataset(str(listed), cache).records):
        cells = [", ".join(record.tags)] if i % 2 else record.tags
        rows += [f" JPEGImages\\{record.path.name} ; {cell} " for cell in cells] + [";"] * (
            i % 5 == 0
        )
    rows.append(rows[3].upper().replace("JPEGIMAGES", "JPEGImages").replace(".JPG", ".jpg"))
    (tmp_path / "tags.csv").write_text("\r\n".join(rows), encoding="utf-8")
    for source in (listed, tmp_path / "tags.csv"):
        own = {
            "data.train": source,
            "data.eval": "",
            "data.cache": tmp_path / f"{source.stem} cache",
        }
        assert main(command(tmp_path / source.stem, tiny | own)) == 0
    assert_trees_close(final_params(tmp_path / "tags"), final_params(tmp_path / "some"), 0)
