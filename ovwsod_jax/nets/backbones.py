"""The backbones by name.

Each maps (image, size, extent) to (map, true size of the map). It has a `stride`, and takes
images whose sides are a `multiple` of some number.
"""

from jax.typing import DTypeLike

from ovwsod_jax.nets import dinov2, resnet, resnet_weights, vgg
from ovwsod_jax.nets.weights import Params

Backbone = vgg.Vgg16 | dinov2.Dinov2 | resnet.ResNetC4
KINDS: dict[str, type[Backbone]] = {
    "vgg16": vgg.Vgg16,
    "dinov2": dinov2.Dinov2,
    "resnet50": resnet.ResNetC4,
}


def load(name: str, source: str) -> Params:
    """Pretrained parameters: "backbone", and the head on regions where the weights have one."""
    return {"vgg16": vgg.load, "dinov2": dinov2.load, "resnet50": resnet_weights.load}[name](source)


def build(name: str, params: Params | None, pixels: str, dtype: DTypeLike) -> Backbone:
    """The module that fits `params`, or the smallest of its family if there are none."""
    if name == "resnet50":  # Its parameters also say which pixels it takes.
        return resnet.ResNetC4(dtype=dtype, **resnet_weights.dimensions(params) if params else {})
    if name == "dinov2":
        dimensions = dinov2.dimensions(params) if params else {}
        return dinov2.Dinov2(pixels=pixels, dtype=dtype, **dimensions)
    return vgg.Vgg16(pixels, dtype)
