"""`import`, beyond the values of whole models, which their own reference tests compare."""

import json
import os
import pickle
import re

import jax
import numpy as np
import pytest
from flax import traverse_util

from ovwsod_jax import cli, settings, workdir
from ovwsod_jax.codet import importing, start
from ovwsod_jax.engine import optimizer
from ovwsod_jax.errors import UserError
from ovwsod_jax.nets import backbones, weights
from tests.support import (
    assert_trees_close,
    drawn_tensors,
    final_params,
    flags,
    imported,
    under,
    write_image,
    write_pth,
)

TINY = {"discovery.regions": 8}


@pytest.fixture
def state(reference):
    return under(reference("codet/tiny_ovcoco"), "state/")


def run_import(config, file, overrides=TINY):
    arguments = f"--config={config}", f"--checkpoint={file}", f"--workdir={file.parent / 'run'}"
    return cli.main(["import", *arguments, *flags(overrides)])


@pytest.mark.reference
@pytest.mark.parametrize("model", ["ovcoco_r50", "ovlvis_r50", "ovlvis_swinb", "ovlvis_eva02l"])
def test_every_tensor_of_the_full_models(reference, monkeypatch, model):
    ref = under(reference("codet/checkpoint_layout"), f"{model}/")
    shapes = {
        str(n): shape[shape >= 0] for n, shape in zip(ref["names"], ref["shapes"], strict=True)
    }
    monkeypatch.setattr(
        weights,
        "_open",
        lambda _: (set(shapes), lambda n: np.broadcast_to(np.float32(1), shapes[n])),
    )
    config, tensors = (
        settings.load(f"codet_{model}".replace("coco_r50", "coco"), {}),
        weights.Tensors(__file__),
    )
    params, classes, base = importing.convert(config, tensors, None)
    assert (len(classes), len(base)) == ((80, 48) if "coco" in model else (1203, 0))
    assert len(params["constants"]["concepts"]) == config.check.concepts
    layout, trained = (
        importing.layout(config, tensors),
        optimizer.split(params, config.model.frozen)[0],
    )
    ours = {
        name for path in traverse_util.flatten_dict(trained, sep="/") for name in layout[path].names
    }
    theirs = ref["names"][ref["trainable"]]
    assert ours == {name for name in theirs if not re.search(r"weight_transform|base\.fc", name)}


def test_every_fault_is_named(state, tmp_path, capsys):
    rpn, norm = "proposal_generator.rpn_head", "backbone.res3.1.conv2.norm.bias"
    missing = [f"{rpn}.conv.bias", norm, "backbone.res3.0.shortcut.weight"]
    fewer = {k: v for k, v in state.items() if k not in missing}
    longer = {
        name: np.pad(state[name], (0, 1))
        for name in (f"{rpn}.conv.bias", f"{rpn}.anchor_deltas.bias")
    }
    for tensors, named in (
        (fewer | {"roi_heads.extra": state[norm]}, [*missing, "roi_heads.extra"]),
        (state | longer, [f"{rpn}.conv.bias [65]", f"{rpn}.anchor_deltas.bias [61]"]),
        (state | {norm: np.zeros(1)}, [f"wrong shape: {norm} [1]\n"]),
        (state | {"backbone.res2.0.conv3.weight": np.zeros(3)}, ["res2.0.conv3.weight [3]"]),
    ):
        assert run_import("codet_ovcoco", write_pth(tmp_path / "a.pth", {"model": tensors})) == 1
        message = capsys.readouterr().err
        assert all(name in message for name in named), message
    assert not (tmp_path / "run").exists()


def test_no_code_is_run(state, tmp_path, capsys):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"model": Trap()}))
    write_pth(tmp_path / "a.pth", {"model": state, "trainer": Trap()})
    for name in ("a.pkl", "a.pth"):
        assert run_import("codet_ovcoco", tmp_path / name) == 1
        assert "it would run posix.mkdir" in capsys.readouterr().err
    assert not (tmp_path / "sprung").exists()
    (tmp_path / "a.pth").write_bytes((tmp_path / "a.pth").read_bytes()[:9999])
    assert run_import("codet_ovcoco", tmp_path / "a.pth") == 1
    assert "cut short" in capsys.readouterr().err


def test_a_box_supervised_model_predicts_and_is_never_overwritten(state, tmp_path, capsys):
    head = "roi_heads.box_predictor"
    state[f"{head}.cls_score.zs_weight"] = state.pop(f"{head}.cls_score.detection_weight")
    state = {k: v for k, v in state.items() if not re.match(rf"{head}\.(fc|weight_tr)", k)}
    (tmp_path / "names.txt").write_text("\r\n".join("abcdefghijkl"))
    small = {"eval.short_side": 64, "eval.proposals": 16, "eval.score_threshold": 0}
    state[f"{head}.freq_weight"] = np.ones(12)
    run = imported("codet_ovcoco", state, tmp_path, small, f"--classes={tmp_path / 'names.txt'}")
    assert workdir.read(run, {}).config.train.box_share == 1
    assert (
        cli.main(
            [
                "predict",
                f"--workdir={run}",
                f"--out={tmp_path}",
                str(write_image(tmp_path / "a.png")),
            ]
        )
        == 0
    )
    rows = json.loads((tmp_path / "detections.json").read_text())
    assert rows and {row["label"] for row in rows} <= set("abcdefghijkl")

    config = settings.load("codet_ovcoco", {"train.start_workdir": str(run)})
    started = start.parameters(config, {}, jax.random.key(0))
    assert started.pop("discovery")["fc1"]["kernel"].shape == (32, 32)
    assert_trees_close(started, final_params(run), 0)
    assert run_import("codet_ovcoco", tmp_path / "model.pth") == 1
    assert "already holds a model" in capsys.readouterr().err


@pytest.mark.parametrize("style", ["detectron2", "caffe", "blobs"])
def test_imagenet_vgg16(reference, tmp_path, tiny, capsys, style):
    tensors = drawn_tensors(reference("dance/model_vgg16"))
    tensors = {k: v for k, v in tensors.items() if re.search("vgg|box_head", k)}
    expected = backbones.load("vgg16", str(write_pth(tmp_path / "a.pth", tensors)), "caffe")
    content = {"model": {k.partition(".")[2]: v for k, v in tensors.items()}, "__author__": "x"}
    if style != "detectron2":
        content = {"fc8_w": np.zeros((9, 9)), "fc6_w_momentum": np.zeros(1)}
        for name, value in tensors.items():
            name = re.sub(
                r".*vgg(\d)\.0\.conv", r"conv\1_" if style == "caffe" else r"vgg\1_0_conv", name
            )
            name = re.sub(r".*fc(\d)", lambda found: f"fc{int(found[1]) + 5}", name)
            content[name.replace(".weight", "_w").replace(".bias", "_b")] = value
    (file := tmp_path / "V-16.pkl").write_bytes(
        pickle.dumps({"blobs": content} if style == "blobs" else content, 2)
    )
    assert run_import("dance_voc07", file, {"model.box_head.width": 32}) == 0
    model = workdir.read(tmp_path / "run", {}).config.model
    assert (
        f"--config.model.weights={model.weights} --config.model.pixels=caffe"
        in capsys.readouterr().out
    )
    assert_trees_close(backbones.load("vgg16", model.weights, model.pixels), expected, 0)
    with pytest.raises(UserError, match=r"needs --config\.model\.pixels=caffe"):
        backbones.load("vgg16", model.weights)
    assert (
        cli.main(["--config=dance_quickstart", f"--workdir={tmp_path / 'run'}", *flags(tiny)]) == 1
    )
    assert "holds imported weights" in capsys.readouterr().err
