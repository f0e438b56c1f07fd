import jax
import numpy as np
import pytest

from ovwsod_jax.errors import UserError
from ovwsod_jax.nets import backbones, weights
from tests.support import assert_relative, write_tiny_dinov2


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 3e-2)])
def test_dinov2_ignores_its_canvas(tmp_path, dtype, tolerance):
    params = backbones.load("dinov2", str(write_tiny_dinov2(tmp_path, 128, 3)))["backbone"]
    canvas, size = np.random.default_rng(0).integers(0, 256, (70, 84, 3), "u1"), np.array([42, 56])

    def run(image, dtype):
        module = backbones.build("dinov2", params, dtype=dtype)
        return jax.jit(module.apply)({"params": params}, image, size, size)

    padded, grid = run(canvas, dtype)
    assert grid.tolist() == [3, 4] and padded.shape == (5, 6, 128)
    assert_relative(padded[:3, :4], run(canvas[:42, :56], "float32")[0], tolerance)


def test_compiling_resnet_ws_changes_nothing():
    """XLA has pooled the sum of a residual block wrongly, though only on maps of some size."""
    module, size = backbones.build("resnet_ws", None, depth=18), np.array([80, 94])
    rng, image = (
        np.random.default_rng(0),
        np.random.default_rng(1).integers(0, 256, (96, 112, 3), "u1"),
    )
    variables = jax.tree.map(
        lambda x: (rng.normal(size=x.shape) / np.sqrt(x.size / x.shape[-1])).astype("f4"),
        jax.eval_shape(module.init, jax.random.key(0), image, size, size),
    )
    inputs = variables, image, size, size
    compiled = jax.jit(module.apply).lower(*inputs).compile({"xla_backend_optimization_level": 2})
    assert_relative(compiled(*inputs)[0], module.apply(*inputs)[0], 1e-4)


def test_wrong_weights_are_named(tmp_path):
    assert weights.is_at_hand(str(tmp_path)) and not weights.is_at_hand(str(tmp_path / "no.pt"))
    with pytest.raises(UserError, match=r"holds no model\.safetensors"):
        backbones.load("vgg16", str(tmp_path))
    with pytest.raises(UserError, match=r"does not hold VGG16 weights.*features\.0\.weight"):
        backbones.load("vgg16", str(write_tiny_dinov2(tmp_path)))
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(UserError, match="does not hold DINOv2 weights"):
        backbones.load("dinov2", str(tmp_path))
    with pytest.raises(UserError, match="is not a folder"):
        backbones.load("dinov2", str(tmp_path / "no" / "such"))
