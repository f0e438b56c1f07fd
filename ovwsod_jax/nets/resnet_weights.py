"""ResNet-50 weights in four layouts. The layout also settles the strides and the pixels."""

from collections.abc import Callable
from typing import Any

from ovwsod_jax.errors import UserError
from ovwsod_jax.nets import layouts
from ovwsod_jax.nets.layouts import Layout, batch_norm
from ovwsod_jax.nets.resnet import DEPTHS, STEMS
from ovwsod_jax.nets.weights import Params, Tensors

_LAYERS = ("shortcut", "conv1", "conv2", "conv3")

# (stage from 2, or 1 for the stem; block; index into _LAYERS) -> the kernel's and the norm's names.
_Names = Callable[[int, int, int], tuple[str, list[str]]]


def _timm(stage: int, block: int, layer: int) -> tuple[str, list[str]]:
    prefix = f"layer{stage - 1}.{block}." if stage > 1 else ""
    conv, norm = (f"conv{layer}", f"bn{layer}") if layer else ("downsample.0", "downsample.1")
    return f"{prefix}{conv}.weight", batch_norm(prefix + norm)


def _transformers(stage: int, block: int, layer: int) -> tuple[str, list[str]]:
    name = f"layer.{layer - 1}" if layer else "shortcut"
    name = f"encoder.stages.{stage - 2}.layers.{block}.{name}" if stage > 1 else "embedder.embedder"
    return f"{name}.convolution.weight", batch_norm(f"{name}.normalization")


def _detectron2(stage: int, block: int, layer: int) -> tuple[str, list[str]]:
    part = f"res{stage}.{block}" if stage > 1 else "stem"
    name = f"{'roi_heads' if stage == 5 else 'backbone'}.{part}.{_LAYERS[layer]}"
    return f"{name}.weight", batch_norm(f"{name}.norm")


def _caffe2(stage: int, block: int, layer: int) -> tuple[str, list[str]]:
    name = f"res{stage}_{block}_branch{('1', '2a', '2b', '2c')[layer]}"
    conv, norm = (name, name) if stage > 1 else ("conv1", "res_conv1")
    return f"{conv}_w", [f"{norm}_bn_s", f"{norm}_bn_b"]


# Whether each is MSRA's.
_LAYOUTS: dict[_Names, bool] = {
    _timm: False,
    _transformers: False,
    _detectron2: True,
    _caffe2: True,
}


def layout(tensors: Tensors, res5: str = "region_head") -> Layout:
    """The backbone, with its last stage in the part `res5`, and their norms under CONSTANTS."""
    prefixes = ((each, tensors.prefix(each(3, 0, 0)[0], each(3, 0, 1)[0])) for each in _LAYOUTS)
    names, prefix = next(((each, p) for each, p in prefixes if p is not None), (_timm, ""))
    if prefix + names(4, DEPTHS["res4"], 1)[0] in tensors.names:
        raise UserError(f"{tensors.problem}: it is deeper")

    def conv(path: str, *place: int) -> Layout:
        kernel, norm = names(*place)
        return layouts.frozen_conv(path, prefix + kernel, [prefix + name for name in norm])

    rules = conv(f"backbone/{STEMS[_LAYOUTS[names]]}", 1, 0, 1)
    for stage, (name, depth) in enumerate(DEPTHS.items(), 2):
        part = res5 if name == "res5" else "backbone"
        for block in range(depth):
            for layer in range(1 if block else 0, len(_LAYERS)):
                rules |= conv(f"{part}/{name}/{block}_{_LAYERS[layer]}", stage, block, layer)
    return rules


def dimensions(params: Params) -> dict[str, Any]:
    """The attributes of the ResNet that has these parameters."""
    msra = STEMS[True] in params
    inner, outer = params["res2"]["0_conv3"]["kernel"].shape[2:]
    return dict(stem=params[STEMS[msra]]["kernel"].shape[3], inner=inner, outer=outer, msra=msra)
