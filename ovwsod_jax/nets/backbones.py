"""The backbones by name.

Each maps (image, size, extent) to (map, true size of the map). It has a `stride`, and takes
images whose sides are a `multiple` of some number.
"""

from jax.typing import DTypeLike

from ovwsod_jax.nets import dinov2, vgg
from ovwsod_jax.nets.weights import Params

Backbone = vgg.Vgg16 | dinov2.Dinov2
KINDS: dict[str, type[Backbone]] = {"vgg16": vgg.Vgg16, "dinov2": dinov2.Dinov2}


def load(name: str, source: str) -> Params:
    """Pretrained parameters: "backbone", and "box_head" where the weights have one."""
    return {"vgg16": vgg.load, "dinov2": dinov2.load}[name](source)


def build(name: str, params: Params | None, pixels: str, dtype: DTypeLike) -> Backbone:
    """The module that fits `params`, or the smallest of its family if there are none."""
    dimensions = dinov2.dimensions(params) if name == "dinov2" and params else {}
    return KINDS[name](pixels=pixels, dtype=dtype, **dimensions)
