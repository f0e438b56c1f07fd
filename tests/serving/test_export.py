"""onnxruntime gives JAX's detections, for every architecture."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from PIL import Image

from ovwsod_jax import Detector, UserError, trained
from ovwsod_jax.cli import main
from ovwsod_jax.engine import method as methods
from ovwsod_jax.exporting import command, natives
from ovwsod_jax.exporting.agreement import Tolerance, compare
from ovwsod_jax.serving.runtime import onnxruntime

pytestmark = pytest.mark.integration
FULL = pytest.mark.acceptance
# Each with the native operator that pools its regions, if one can.
ARCHITECTURES = [
    ("dance_small", "RoiAlign"),
    ("dance_voc07", "MaxRoiPool"),
    pytest.param("dance_voc07:resnet_ws18", "MaxRoiPool", marks=FULL),
    ("codet_small", "RoiAlign"),
    ("codet_ovcoco", "MatMul"),
    ("codet_ovlvis_r50", "RoiAlign"),
    pytest.param("codet_ovlvis_swinb", "RoiAlign", marks=FULL),
    pytest.param("codet_ovlvis_eva02l", "RoiAlign", marks=FULL),
]


def exported(model, folder, *options):
    assert main(["export", f"--workdir={model}", f"--out={folder}/model.onnx", *options]) == 0
    return folder / "model.onnx"


def at_scale(pictures, model):
    run, params = trained.load(model)
    servable = methods.create(run.config, run.classes).servable(params, False)
    return [command.at_scale(picture, servable) for picture in pictures]


def assert_same(ours, theirs):
    compared, matched, *_ = compare(ours, theirs, command.TOLERANCES["float32"])
    assert matched == compared > 0


@pytest.mark.parametrize(("name", "pooler"), ARCHITECTURES)
def test_the_same_detections(bundle, pictures, name, pooler, tmp_path, capsys):
    file = exported(bundle(name), tmp_path)
    assert "onnxruntime against JAX on 2 images" in capsys.readouterr().out
    onnx.checker.check_model(model := onnx.load(file))
    operators = {node.op_type for node in model.graph.node}
    assert {pooler, "NonMaxSuppression"} <= operators and "Loop" not in operators
    models, scaled = (
        (Detector.load(file), Detector.load(bundle(name))),
        at_scale(pictures, bundle(name)),
    )
    # Each resizes for itself here, and rounds a few pixels differently.
    for ours, theirs in zip(*(model(pictures) for model in models), strict=True):
        compared, matched, *_ = compare([ours], [theirs], Tolerance(0.5, 0.01, 0.03))
        assert matched >= 0.8 * compared
    ours, theirs = (model(scaled) for model in models)
    assert_same(ours, theirs)
    assert (ours[0].masks is not None) == ("lvis" in name)
    for i in range(5 if ours[0].masks else 0):
        assert np.mean(ours[0].mask(i) != theirs[0].mask(i)) < 1e-3


def test_the_file_alone(bundle, pictures, tmp_path):
    file = exported(bundle("dance_small"), tmp_path)
    session, image = onnxruntime().InferenceSession(file), pictures[0]
    assert json.loads(session.get_modelmeta().custom_metadata_map["labels"])[2] == "teddy bear"
    assert [each.name for each in session.get_outputs()] == ["boxes", "scores", "labels"]
    for proposals, count in ([], 0), ([[5, 5, 5, 90]], 0), ([[-9, 20.5, 999, 200]], 3):
        inputs = {"image": image, "proposals": np.float32(proposals).reshape(-1, 4)}
        boxes = session.run(None, inputs)[0]
        assert len(boxes) == count and ((boxes >= 0) & (boxes <= (333, 240, 333, 240))).all()

    Image.fromarray(image).save(tmp_path / "a.png")
    code = "import sys; from ovwsod_jax.cli import main; sys.exit(main() or 'jax' in sys.modules)"
    arguments = "predict", f"--model={file}", f"--out={tmp_path}", tmp_path / "a.png"
    subprocess.run([sys.executable, "-c", code, *arguments], check=True)
    assert len(json.loads((tmp_path / "detections.json").read_text())) > 3
    sizes = [(1, 1), (1, 3000), (3000, 2)]
    assert len(Detector.load(file)([np.zeros((*size, 3), np.uint8) for size in sizes])) == 3


def test_the_vocabulary_can_change_at_run_time(bundle, pictures, tmp_path):
    model = bundle("codet_small")
    file = exported(model, tmp_path, "--vocabulary=é <b>, dog", "--open-vocabulary")
    ours, theirs = Detector.load(file), Detector.load(model)
    pictures = at_scale(pictures, model)
    assert ours.classes == ("é <b>", "dog")
    assert_same(ours(pictures[:1]), theirs(pictures[:1], ours.classes))
    words = ["kite", "cat", "bus", "red hat"]
    longer = {name: 3 * vector for name, vector in theirs.embed(words).items()}
    assert_same(ours(pictures[:1], longer), theirs(pictures[:1], words))
    with pytest.raises(UserError, match="has no text tower"):
        ours(pictures[0], words)


@pytest.mark.parametrize("precision", ["float16", "int8"])
def test_smaller_files(bundle, precision, tmp_path, monkeypatch):
    monkeypatch.setattr("ovwsod_jax.exporting.graph._LARGE", 10_000)
    graph = onnx.load(exported(bundle("dance_small"), tmp_path, f"--precision={precision}")).graph
    weights = (bundle("dance_small") / "model.safetensors").stat().st_size
    assert sum(tensor.ByteSize() for tensor in graph.initializer) < 0.9 * weights


def test_a_file_that_disagrees_is_not_written(bundle, tmp_path, monkeypatch, capsys):
    pooled = natives._pooled
    monkeypatch.setattr(natives, "_pooled", lambda *inputs: -pooled(*inputs))
    (tmp_path / "old.onnx").write_text("earlier")
    assert main(["export", f"--workdir={bundle('dance_small')}", f"--out={tmp_path}/old.onnx"]) == 1
    assert "disagree, so nothing was written" in capsys.readouterr().err
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]
    with pytest.raises(UserError, match="is not a file that `export` wrote"):
        Detector.load(tmp_path / "old.onnx")
