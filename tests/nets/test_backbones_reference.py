"""Swin, EVA02, their pyramids and ResNet-WS against the authors', with noise in the padding."""

import jax
import numpy as np
import pytest

from ovwsod_jax.codet.cascade import PYRAMIDS
from ovwsod_jax.nets import backbones, layouts
from ovwsod_jax.nets.weights import Tensors
from tests.support import assert_relative, drawn_tensors, under, write_pth

pytestmark = pytest.mark.reference


def on_canvas(image, extra):
    image = image.transpose(1, 2, 0)
    canvas = np.random.default_rng(0).normal(size=np.add(image.shape, (*extra, 0))).astype("f4")
    canvas[: image.shape[0], : image.shape[1]] = image
    return canvas, np.array(image.shape[:2])


def compare(ours, theirs, tolerance):
    _, height, width = theirs.shape
    assert_relative(np.transpose(ours, (2, 0, 1))[:, :height, :width], theirs, tolerance)


def with_pyramid(ref, name, folder, channels, **options):
    """(image, extent) -> the backbone's maps, then the pyramid's."""
    tensors, pyramid = (
        Tensors(str(write_pth(folder / "a.pth", under(ref, "state/")))),
        PYRAMIDS[name],
    )
    params = layouts.read(tensors, backbones.KINDS[name].layout(tensors) | pyramid.layout(), "")
    module = backbones.build(name, params["backbone"], remat=True, drop_path=0.5, **options)

    @jax.jit
    def run(image, extent, key=None):
        maps = module.apply({"params": params["backbone"]}, image, extent, key, method="features")
        return maps + pyramid(channels).apply({"params": params["pyramid"]}, maps, extent)

    return run


@pytest.mark.parametrize("extra", [pytest.param((0, 0), marks=pytest.mark.acceptance), (160, 32)])
def test_swin(reference, tmp_path, extra):
    ref = under(reference("codet/tiny_swin"), "")
    maps = with_pyramid(ref, "swin", tmp_path, 8)(*on_canvas(ref["input"][0], extra))
    for name, ours in zip("swin1 swin2 swin3 p3 p4 p5 p6 p7".split(), maps, strict=True):
        compare(ours, ref[f"out/{name}"][0], 5e-4)


def test_eva(reference, tmp_path):
    """The small square lies on the large one's canvas."""
    ref = under(reference("codet/tiny_eva"), "")
    run = with_pyramid(ref, "eva02", tmp_path, 4, head_width=16, window=8)
    for case, side in (("full", 192), ("half", 96)):
        inputs = on_canvas(ref["input"][0, :, :side, :side], (192 - side,) * 2)
        for name, ours in zip("last_feat p2 p3 p4 p5 p6 p7".split(), run(*inputs), strict=True):
            compare(ours, ref[f"{case}/{name}"][0], 5e-4)
    dropped = {float(run(*inputs, jax.random.key(seed))[0].sum()) for seed in range(8)}
    assert 1 < len(dropped) <= 8


@pytest.mark.parametrize("depth", [18, 50])
def test_resnet_ws(reference, tmp_path, depth):
    ref = reference(f"dance/backbone_resnet_ws{depth}")
    file = write_pth(
        tmp_path / "a.pth", {f"backbone.{k}": v for k, v in drawn_tensors(ref).items()}
    )
    params = backbones.load("resnet_ws", str(file))
    module = backbones.build("resnet_ws", params["backbone"])
    variables = {"params": params["backbone"], "constants": params["constants"]["backbone"]}
    run = jax.jit(lambda *inputs: module.apply(*inputs, method="features"))
    ours, size = run(variables, *on_canvas(ref["input"], (9, 20)))
    assert module.depth == depth and tuple(size) == ref["output"].shape[1:]
    compare(ours[..., ::16], ref["output"], 1e-4)
