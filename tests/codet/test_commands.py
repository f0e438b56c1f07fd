"""CoDet as a user runs it, on a tiny model."""

import json
import shutil

import jax
import numpy as np
import pytest

from ovwsod_jax.cli import main
from ovwsod_jax.codet.batches import TrainingBatches
from ovwsod_jax.data.sources import read_dataset
from ovwsod_jax.engine.checkpoints import latest_step
from ovwsod_jax.errors import UserError
from tests import support
from tests.support import assert_trees_close, final_params, logged, run_main, scores


def command(workdir, overrides, config="codet_quickstart"):
    return support.command(workdir, overrides, config)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny_codet):
    """On the four devices of this process."""
    workdir = tmp_path_factory.mktemp("trained")
    assert main(command(workdir, tiny_codet)) == 0
    return workdir


def test_what_a_run_leaves(trained):
    stored = json.loads((trained / "config.json").read_text())
    assert stored["classes"] == ["ball", "flower", "star", "tile", "wedge"]
    assert stored["base_classes"] == ["ball", "flower", "tile"]
    lines = logged(trained)
    assert ["loss_region_word" in line for line in lines] == [False] * 5 + [True] * 5
    assert [line["rate"] for line in lines[:5]] == [line["rate"] for line in lines[5:]]
    terms = [value for name, value in lines[-1].items() if name.startswith("loss_")]
    assert len(terms) == 6 and sum(terms) == pytest.approx(lines[-1]["loss"])
    found = scores(trained)
    assert found["AP50_novel"] == found["AP50/star"]  # These scenes show no wedge.
    assert {"AP", "AP50", "AP50_base", "cover_rate", "cover_rate_novel"} <= set(found)
    assert (trained / "discovered/star.jpg").is_file()


@pytest.mark.acceptance
def test_one_device_gives_the_same_run(trained, tiny_codet, tmp_path):
    output = run_main(*command(tmp_path, tiny_codet))
    assert "devices: 1 x cpu" in output and "test AP50_novel: " in output and "wedge (" in output
    assert_trees_close(logged(tmp_path), logged(trained), 1e-4)
    assert_trees_close(final_params(tmp_path), final_params(trained), 1e-4)
    assert_trees_close(scores(tmp_path), scores(trained), 0.1)


def test_resuming_in_each_stage_and_between_them(trained, tiny_codet, tmp_path, monkeypatch):
    load, overrides = TrainingBatches.__call__, tiny_codet | {"data.eval": ""}
    for saved in (4, 5, 8):

        def interrupted(self, step, *host, saved=saved):
            if step == saved:
                raise UserError("no more input")
            return load(self, step, *host)

        with monkeypatch.context() as patch:
            patch.setattr(TrainingBatches, "__call__", interrupted)
            assert main(command(tmp_path, overrides)) == 1
        assert latest_step(tmp_path) == saved
    assert main(command(tmp_path, overrides)) == 0
    assert logged(tmp_path) == logged(trained)
    assert_trees_close(final_params(tmp_path), final_params(trained), 0)


def test_the_stages_as_two_runs(trained, tiny_codet, tmp_path, capsys):
    each = tiny_codet | {"train.steps": 5, "data.eval": ""}
    first = each | {"train.box_share": 1, "data.captions": ""}
    second = each | {"train.box_share": 0, "train.start_workdir": tmp_path / "box"}
    assert main(command(tmp_path / "box", first)) == 0
    assert main(command(tmp_path / "other", second | {"model.box_head.bins": 3})) == 1
    assert "was trained with another model.box_head" in capsys.readouterr().err
    assert main(command(tmp_path / "codet", second)) == 0
    assert_trees_close(final_params(tmp_path / "codet"), final_params(trained), 0)


def test_predict_takes_any_words(trained, cache, tmp_path, capsys):
    photo = read_dataset("scenes://coco_test/5", cache).records[0].path
    moved = shutil.copytree(trained, tmp_path / "moved")

    def predict(*options):
        assert (
            main(["predict", f"--workdir={moved}", f"--out={tmp_path}", *options, str(photo)]) == 0
        )
        return json.loads((tmp_path / "detections.json").read_text())

    words = ["Star", "teddy bear", "<|endoftext|> {0} é", "very " * 99 + "long"]
    typed = predict(f"--vocabulary= {' ,'.join(words)},, star", "--config.eval.detections=400")
    assert {row["label"] for row in typed} == set(words)
    # The tokenizer ignores case, so the typed name must act as the class that it was trained with.
    best = next(row for row in typed if row["label"] == "Star")
    own = next(row for row in predict("--config.eval.detections=400") if row["label"] == "star")
    np.testing.assert_allclose(
        [own["score"], *own["box"]], [best["score"], *best["box"]], atol=0.01
    )
    assert main(["predict", f"--workdir={moved}", f"--out={tmp_path}", "--vocabulary=,", "x"]) == 1
    assert "--vocabulary needs names" in capsys.readouterr().err


def test_eval_on_a_voc_list(trained, tmp_path):
    moved = shutil.copytree(trained, tmp_path / "moved")
    assert main(["eval", f"--workdir={moved}", "--config.data.eval=scenes://test/5"]) == 0
    found = scores(moved)
    assert found["AP50_novel"] == found["mAP/star"]


def test_ready_tables_need_no_tower(tiny_codet, tmp_path, capsys):
    table = np.random.default_rng(0).normal(size=(5, 24)).astype(np.float16)
    np.save(tmp_path / "all.npy", table)
    np.save(tmp_path / "short.npy", table[:4])
    own = {"text.classes_file": tmp_path / "all.npy", "text.concepts_file": tmp_path / "all.npy"}
    own = tiny_codet | own | {"data.eval": "", "train.box_share": 0, "train.steps": 1}
    assert main(command(tmp_path / "run", own)) == 1
    assert "widths [24, 32] cannot be mixed" in capsys.readouterr().err
    own |= {"text.weights": tmp_path, "loss.image_text": 0, "loss.mask_mentioned": True}
    assert (
        main(command(tmp_path / "run", own | {"text.concepts_file": tmp_path / "short.npy"})) == 1
    )
    assert "a finite row for each of 5 names" in capsys.readouterr().err
    # Groups of four, with two images on each device.
    own |= {"discovery.rule": "heuristic", "precision": "bfloat16"}
    assert main(command(tmp_path / "run", own, "codet_quickstart:group4")) == 0
    params = final_params(tmp_path / "run")
    assert {leaf.dtype.name for leaf in jax.tree.leaves(params)} == {"float32"}
    unit = table / np.linalg.norm(table.astype(np.float32), axis=1, keepdims=True)
    np.testing.assert_allclose(params["constants"]["concepts"], unit, atol=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data.captions": ""}, "pass the captions as --config.data.captions"),
        ({"data.captions": "scenes://train/14"}, "has a caption"),
        ({"data.captions": "scenes://captions/13"}, "the training images or their labels differ"),
        ({"data.train": "scenes://captions/14"}, "has no boxes"),
        ({"discovery.group_size": 3}, "discovery.group_size, 3, must divide"),
        ({"text.prompt": "a thing"}, "text.prompt needs {}"),
    ],
)
def test_a_mistake_is_one_line(trained, tiny_codet, change, message, capsys):
    assert main(command(trained, tiny_codet | change)) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
