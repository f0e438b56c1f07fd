"""The Python interface, and bundles."""

import json
import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image

from ovwsod_jax import Detector, UserError, trained
from ovwsod_jax.cli import main
from tests.support import assert_trees_close, command, final_params


@pytest.fixture(scope="module")
def detector(bundle):
    return Detector.load(bundle("codet_small"), {"eval.detections": 7})


def test_every_form_of_an_image_gives_the_same(detector, pictures, tmp_path):
    pixels, exif = pictures[0], Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(pixels)).save(path := tmp_path / "turned.png", exif=exif)
    opaque = np.dstack([pixels, np.full(pixels.shape[:2], 255, np.uint8)])
    with Image.open(path) as turned:
        results = detector(iter([path, str(path), turned, Image.fromarray(pixels), opaque]))
        assert turned.size == pixels.shape[:2]
    one = detector(pixels)
    assert len(one) == 7 and type(one.boxes) is np.ndarray and detector([]) == []
    for result in [*results, *detector(np.stack([pixels, pixels]))]:
        assert_trees_close(result.found, one.found, 1e-4)


def test_a_result_draws_itself_and_converts(detector, pictures):
    result = detector(pictures[0], "dog, red hat")
    assert set(result.names) <= {"dog", "red hat"} == set(result.classes)
    assert len(result.above(result.scores[2])) == 3 and len(result.above(2)) == 0
    np.testing.assert_array_equal(result.draw(2), pictures[0])
    assert (np.asarray(result.draw(0)) != pictures[0]).any()
    row = json.loads(json.dumps(result.to_coco(9, {"dog": 18, "red hat": 4})))[0]
    assert (row["image_id"], row["category_id"]) == (9, (18, 4)[result.labels[0]])
    (x, y, width, height), score = row["bbox"], row["score"]
    np.testing.assert_allclose(
        [x, y, x + width, y + height, score], [*result.boxes[0], result.scores[0]]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([np.zeros((3, 9, 9), np.uint8)], r"is uint8\[3, 9, 9\], not uint8\[H, W, 3\]"),
        ([np.zeros((9, 9, 3))], "is float64"),
        ([np.zeros((0, 9, 3), np.uint8)], "has no pixels"),
        (["missing.jpg"], "there is no image missing.jpg"),
        ([[None]], "not a path"),
        ([[], []], "needs names"),
        ([np.zeros((9, 9), np.uint8), {"cat": np.ones(5)}], "cannot be mixed"),
    ],
)
def test_mistakes(detector, arguments, message):
    with pytest.raises(UserError, match=message):
        detector(*arguments)


def test_a_bundle_from_the_hub(bundle, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = {"someone/pets": bundle("codet_small")}
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: folder[name])
    for name in ("someone/pets", "hf://someone/pets"):
        assert trained.load(name).run.classes == ["cat", "dog", "teddy bear"]
    with pytest.raises(UserError, match="could not be downloaded"):
        trained.load("someone/else")
    (tmp_path / "runs").mkdir()
    with pytest.raises(UserError, match=r"it has no config\.json"):
        trained.load("runs/typo")


def test_a_run_is_bundled_and_training_starts_from_bundles(bundle, tiny, tmp_path, capsys):
    still = tiny | {"train.steps": 1, "optimizer.rate": 0, "data.eval": ""}
    assert (
        main(command(tmp_path / "a", still | {"train.start_workdir": bundle("dance_small")})) == 0
    )
    given, first = trained.load(bundle("dance_small")).params, final_params(tmp_path / "a")
    assert_trees_close(first["box_head"], given["box_head"], 0)
    assert first["heads"]["classes1"]["bias"].shape == (6,)

    share = ["bundle", f"--workdir={tmp_path / 'a'}", f"--out={tmp_path / 'shared'}"]
    assert (main(share), main(share)) == (0, 1) and "is not empty" in capsys.readouterr().err
    assert str(tmp_path.parent) not in (tmp_path / "shared/config.json").read_text()
    shutil.rmtree(tmp_path / "a")
    assert main(command(tmp_path / "shared", still)) == 1
    assert "holds a model" in capsys.readouterr().err
    again = still | {"train.start_workdir": tmp_path / "shared", "seed": 1}
    assert main(command(tmp_path / "b", again)) == 0
    assert_trees_close(final_params(tmp_path / "b"), first, 0)
    assert (
        main(command(tmp_path / "c", again | {"train.start_workdir": bundle("codet_small")})) == 1
    )
    assert "was trained with another method" in capsys.readouterr().err
