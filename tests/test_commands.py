"""The commands as a user runs them, on a tiny model."""

import json
import re
import shutil

import jax
import numpy as np
import pytest
from PIL import Image

from ovwsod_jax.cli import main
from ovwsod_jax.data.sources import read_dataset
from tests import support
from tests.support import assert_trees_close, command, final_params, logged, run_main, scores


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny):
    workdir = tmp_path_factory.mktemp("trained")
    output = run_main(*command(workdir, tiny))
    assert "devices: 1 x cpu" in output and "test mAP: " in output
    return workdir


def test_what_a_run_leaves(trained):
    stored = json.loads((trained / "config.json").read_text())
    assert stored["classes"] == ["ball", "flower", "star", "tile", "wedge"]
    lines = logged(trained)
    assert [line["step"] for line in lines] == list(range(1, 11))
    terms = [value for name, value in lines[0].items() if name.startswith("loss_")]
    assert len(terms) == 8 and sum(terms) == pytest.approx(lines[0]["loss"])
    assert lines[-1]["loss"] < lines[0]["loss"]
    assert 0 <= scores(trained)["mAP"] <= 100
    assert len(list((trained / "pictures").iterdir())) == 5


def test_four_devices_give_the_same_run(trained, tiny, tmp_path):
    assert "devices: 4 x cpu" in run_main(*command(tmp_path, tiny), devices=4)
    assert_trees_close(logged(tmp_path), logged(trained), 1e-4)
    assert_trees_close(final_params(tmp_path), final_params(trained), 1e-4)
    assert_trees_close(scores(tmp_path), scores(trained), 0.1)


def test_scrambling_the_training_boxes_changes_no_parameter(tiny, cache, tmp_path):
    rng, source = np.random.default_rng(0), read_dataset("scenes://val/8", cache).source
    for name in ("true", "scrambled"):
        root = shutil.copytree(source.parents[2], tmp_path / name)
        for file in (root / "Annotations").iterdir() if name == "scrambled" else ():
            file.write_text(re.sub(r"\d+", lambda _: str(rng.integers(1, 99)), file.read_text()))
        own = {"data.train": root / "ImageSets/Main/val.txt", "data.cache": root / "cache"}
        assert main(command(root / "run", tiny | own)) == 0
    true, scrambled = tmp_path / "true/run", tmp_path / "scrambled/run"
    assert_trees_close(final_params(scrambled), final_params(true), 0)
    assert scores(scrambled)["mAP"] == scores(true)["mAP"]
    assert "CorLoc" in scores(true)


def test_vgg16_from_pixels_in_bfloat16_with_tta(tiny, tmp_path):
    overrides = tiny | {"model.weights": "", "model.box_head.channels": 0, "precision": "bfloat16"}
    overrides |= {"train.steps": 2, "train.short_sides": 32, "train.sample_proposals": 0}
    overrides |= {"model.frozen": "backbone/vgg1,backbone/vgg2,backbone/vgg3,backbone/vgg4"}
    overrides |= {"data.eval": "scenes://test/1", "eval.tta_short_sides": 32, "data.long_side": 32}
    assert main(command(tmp_path, overrides, "dance_voc07")) == 0
    params = final_params(tmp_path)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(params)} == {"float32"}
    assert params["backbone"]["vgg5_conv1"]["bias"].any()
    assert not params["backbone"]["vgg4_conv3"]["bias"].any()


def test_dance_on_coco_files(trained, tiny, tmp_path, capsys):
    own = {"data.train": "scenes://boxes/10", "data.eval": "scenes://coco_test/5", "train.steps": 1}
    assert main(command(tmp_path, tiny | own | {"eval.corloc": False})) == 0
    assert json.loads((tmp_path / "config.json").read_text())["classes"] == [
        "ball",
        "flower",
        "tile",
    ]
    assert {"AP", "AP50", "AP50/ball"} <= set(scores(tmp_path))
    assert "AP50_novel" not in scores(tmp_path)
    photo = next((trained / "pictures").iterdir())
    assert main(
        ["predict", f"--workdir={trained}", f"--out={tmp_path}", "--vocabulary=a", str(photo)]
    )
    assert "detects only its own classes" in capsys.readouterr().err


def test_a_run_continues_from_its_own_config(trained, tmp_path):
    moved = shutil.copytree(trained, tmp_path / "moved")
    shutil.rmtree(moved / "checkpoints/10")
    assert main([f"--config={moved}/config.json", f"--workdir={moved}", "--config.data.eval="]) == 0
    assert_trees_close(final_params(moved), final_params(trained), 1e-4)


def test_eval_needs_only_the_work_directory(trained, tmp_path):
    moved = shutil.copytree(trained, tmp_path / "moved")
    (moved / "eval.json").unlink()
    assert main(["eval", f"--workdir={moved}", "--config.data.train=gone.csv"]) == 0
    assert_trees_close(scores(moved), scores(trained), 0.1)


def test_predict(trained, cache, tmp_path, capsys):
    photo, photos = read_dataset("scenes://test/5", cache).records[0], tmp_path / "photos"
    paths = [support.write_image(photos / folder / "a.png", (1, 1)) for folder in "xy"]
    paths.append(shutil.copy(photo.path, photos / "scene.jpg"))
    (photos / "broken.jpg").write_text("not an image")
    for _ in range(2):  # The second time, the pictures of the first lie among the inputs.
        assert main(["predict", f"--workdir={trained}", f"--out={photos}", str(photos)]) == 1
        assert "error: 1 of 4 images could not be read" in capsys.readouterr().err

    found = json.loads((photos / "detections.json").read_text())
    assert {row["file"] for row in found} == set(map(str, paths))
    sizes = [Image.open(f"{path}.boxes.jpg").size for path in paths]
    assert sizes == [(1, 1), (1, 1), photo.size[::-1]]
    # It runs the backbone itself, and agrees with `eval`, which read cached features.
    best = next(row for row in found if row["file"].endswith("scene.jpg"))
    lines = next(trained.glob(f"results/*/Main/*_{best['label']}.txt")).read_text().splitlines()
    written = np.array([line.split()[1:] for line in lines if line.startswith(photo.id)], float)
    expected = np.array([best["score"], *best["box"]]) + (0, 1, 1, 0, 0)
    assert (np.abs(written - expected) < (0.002, 0.2, 0.2, 0.2, 0.2)).all(axis=1).any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"optimizer.rate": 0.5}, "holds another run: optimizer.rate was 0.003, not 0.5"),
        ({"data.train": "scenes://train/13"}, "the training images or their labels differ"),
        ({"data.train": "missing.csv"}, "does not exist"),
        ({"train.batch_size": 6}, "4 devices cannot share a batch of 6 images"),
    ],
)
def test_a_mistake_is_one_line_and_loses_nothing(trained, tiny, change, message, capsys):
    before = {file: file.read_bytes() for file in trained.rglob("*") if file.is_file()}
    assert main(command(trained, tiny | change)) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert before == {file: file.read_bytes() for file in trained.rglob("*") if file.is_file()}


@pytest.mark.parametrize("name", ["config.json", "frozen/peas.jpg"])
def test_a_folder_of_other_things_is_left_alone(tiny, tmp_path, name, capsys):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    assert main(command(tmp_path, tiny)) == 1
    assert "a work directory" in capsys.readouterr().err
    assert (tmp_path / name).read_text() == "{}"


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="there is a GPU")
def test_a_missing_accelerator_is_an_error(tiny, tmp_path):
    process = support.start_main(*command(tmp_path, tiny), "--platform=gpu")
    errors = process.communicate()[1]
    assert process.returncode == 1 and "cannot use the platform 'cuda'" in errors
    assert "Traceback" not in errors and not list(tmp_path.iterdir())
