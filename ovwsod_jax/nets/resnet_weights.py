"""ResNet-50 weights in four layouts. The layout also settles the strides and the pixels."""

from collections.abc import Callable
from typing import Any

import numpy as np
from flax import traverse_util

from ovwsod_jax.errors import UserError
from ovwsod_jax.nets.resnet import DEPTHS, STEMS
from ovwsod_jax.nets.weights import CONSTANTS, Params, Tensors, kernel_from_torch

_EPSILON = 1e-5
_LAYERS = ("shortcut", "conv1", "conv2", "conv3")

# (stage from 2, or 1 for the stem; block; index into _LAYERS) -> the names of the kernel, of the
# norm's scale and bias, and of its mean and variance unless they are folded in already.
_Names = Callable[[int, int, int], list[str]]


def _torch(conv: str, norm: str) -> list[str]:
    parts = ("weight", "bias", "running_mean", "running_var")
    return [f"{conv}.weight", *(f"{norm}.{part}" for part in parts)]


def _timm(stage: int, block: int, layer: int) -> list[str]:
    prefix = f"layer{stage - 1}.{block}." if stage > 1 else ""
    conv, norm = (f"conv{layer}", f"bn{layer}") if layer else ("downsample.0", "downsample.1")
    return _torch(prefix + conv, prefix + norm)


def _transformers(stage: int, block: int, layer: int) -> list[str]:
    name = f"layer.{layer - 1}" if layer else "shortcut"
    name = f"encoder.stages.{stage - 2}.layers.{block}.{name}" if stage > 1 else "embedder.embedder"
    return _torch(f"resnet.{name}.convolution", f"resnet.{name}.normalization")


def _detectron2(stage: int, block: int, layer: int) -> list[str]:
    part = f"res{stage}.{block}" if stage > 1 else "stem"
    name = f"{'roi_heads' if stage == 5 else 'backbone'}.{part}.{_LAYERS[layer]}"
    return _torch(name, f"{name}.norm")


def _caffe2(stage: int, block: int, layer: int) -> list[str]:
    name = f"res{stage}_{block}_branch{('1', '2a', '2b', '2c')[layer]}"
    conv, norm = (name, name) if stage > 1 else ("conv1", "res_conv1")
    return [f"{conv}_w", f"{norm}_bn_s", f"{norm}_bn_b"]


# Whether each is MSRA's.
_LAYOUTS: dict[_Names, bool] = {
    _timm: False,
    _transformers: False,
    _detectron2: True,
    _caffe2: True,
}


def load(source: str) -> Params:
    """{"backbone": ..., "region_head": res5}, with their norms under CONSTANTS."""
    tensors = Tensors(source, "ResNet-50")
    names = next((each for each in _LAYOUTS if each(1, 0, 1)[0] in tensors.names), _timm)
    if names(4, DEPTHS["res4"], 1)[0] in tensors.names:
        raise UserError(f"{tensors.problem}: it is deeper")
    layers: dict[tuple[str, ...], list[str]] = {}
    layers["backbone", STEMS[_LAYOUTS[names]]] = names(1, 0, 1)
    for stage, (name, depth) in enumerate(DEPTHS.items(), 2):
        part = "region_head" if name == "res5" else "backbone"
        for block in range(depth):
            for layer in range(1 if block else 0, len(_LAYERS)):
                layers[part, name, f"{block}_{_LAYERS[layer]}"] = names(stage, block, layer)

    flat: dict[tuple[str, ...], np.ndarray] = {}
    for path, own in layers.items():
        kernel, scale, bias, *moments = (tensors[name] for name in own)
        mean, variance = moments or (0, 1)
        scale = scale / np.sqrt(np.float32(variance + _EPSILON))
        flat[*path, "kernel"] = kernel_from_torch(kernel)
        flat[CONSTANTS, *path, "scale"], flat[CONSTANTS, *path, "bias"] = scale, bias - mean * scale
    return traverse_util.unflatten_dict(flat)


def dimensions(params: Params) -> dict[str, Any]:
    """The attributes of the `ResNetC4` that has these parameters."""
    msra = STEMS[True] in params
    inner, outer = params["res2"]["0_conv3"]["kernel"].shape[2:]
    return dict(stem=params[STEMS[msra]]["kernel"].shape[3], inner=inner, outer=outer, msra=msra)
