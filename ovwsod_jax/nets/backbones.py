"""The backbones by name.

Most map (image, size, extent) to (map, true size of the map), and have a `stride`. Those that feed
a pyramid also take a key for stochastic depth, and give a list of maps. Each takes images whose
sides are a `multiple` of some number.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from ovwsod_jax.errors import UserError
from ovwsod_jax.nets import dinov2, eva, layouts, resnet, resnet_weights, resnet_ws, swin, vgg
from ovwsod_jax.nets.layouts import Layout
from ovwsod_jax.nets.weights import Params, Tensors

Backbone = vgg.Vgg16 | dinov2.Dinov2 | resnet.ResNetC4 | resnet_ws.ResNetWs
PyramidBackbone = resnet.ResNet | swin.Swin | eva.Eva02


class Kind(NamedTuple):
    """A backbone's module, its name in messages, and how its weights are read and measured."""

    module: Any
    title: str
    layout: Callable[[Tensors], Layout]
    dimensions: Callable[[Params], dict[str, Any]]


_whole_resnet = functools.partial(resnet_weights.layout, res5="backbone")
KINDS = {
    "vgg16": Kind(vgg.Vgg16, "VGG16", vgg.layout, lambda _: {}),
    "dinov2": Kind(dinov2.Dinov2, "DINOv2", dinov2.layout, dinov2.dimensions),
    "resnet_ws": Kind(resnet_ws.ResNetWs, "ResNet-WS", resnet_ws.layout, resnet_ws.dimensions),
    "resnet50": Kind(
        resnet.ResNetC4, "ResNet-50", resnet_weights.layout, resnet_weights.dimensions
    ),
    "resnet50_fpn": Kind(resnet.ResNet, "ResNet-50", _whole_resnet, resnet_weights.dimensions),
    "swin": Kind(swin.Swin, "Swin", swin.layout, swin.dimensions),
    "eva02": Kind(eva.Eva02, "EVA02", eva.layout, eva.dimensions),
}


def load(name: str, source: str, pixels: str = "imagenet") -> Params:
    """Pretrained parameters: "backbone", and the head on regions where the weights have one."""
    tensors = Tensors(source, KINDS[name].title)
    params = layouts.read(tensors, KINDS[name].layout(tensors))
    if name == "vgg16" and not vgg.is_timm(tensors) and pixels != "caffe":
        raise UserError(f"{source} holds Caffe's VGG16, which needs --config.model.pixels=caffe")
    return params


def build(name: str, params: Params | None, **options: Any) -> Any:
    """The module that fits `params`, with those `options` that it has.

    With no parameters, it has the size that the configs use.
    """
    kind = KINDS[name]
    known = {field.name for field in dataclasses.fields(kind.module)}
    options = {option: value for option, value in options.items() if option in known}
    return kind.module(**options | (kind.dimensions(params) if params else {}))
