"""The DANCE network, for one image: backbone, pooler, box head and heads."""

from typing import cast

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int
from ml_collections import ConfigDict

from ovwsod_jax.dance.examples import View
from ovwsod_jax.dance.heads import Heads, Logits
from ovwsod_jax.nets import backbones
from ovwsod_jax.nets.weights import Params
from ovwsod_jax.ops.padding import zero_outside
from ovwsod_jax.ops.roi_align import roi_align
from ovwsod_jax.ops.roi_pool import roi_pool


class BoxHead(nn.Module):
    """A feature per box: pooling, then two dense layers. The defaults are the paper's.

    Attributes:
      pooler: "max" for ROIPool, "mean" for ROIAlign.
      context: Each side of a box moves outwards by this share of its size before pooling.
      channels: A learnt projection narrows the map to this before pooling; 0 for none.
    """

    stride: int
    width: int = 4096
    pooler: str = "max"
    bins: int = 7
    context: float = 0.0
    channels: int = 0
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(
        self, features: Float[Array, "h w D"], size: Int[Array, " 2"], boxes: Float[Array, "R 4"]
    ) -> Float[Array, "R width"]:
        def dense(name: str, width: int, x: Array) -> Array:
            init = nn.initializers.lecun_uniform()
            return nn.Dense(width, kernel_init=init, dtype=self.dtype, name=name)(x)

        if self.channels:
            features = nn.LayerNorm(name="norm")(zero_outside(features, size).astype(jnp.float32))
            features = dense("narrow", self.channels, features)
        margin = self.context * (boxes[:, 2:] - boxes[:, :2])
        boxes += jnp.concatenate([-margin, margin], axis=1)
        pool = roi_pool if self.pooler == "max" else roi_align
        x = pool(features.astype(self.dtype), boxes, stride=self.stride, bins=self.bins, size=size)
        x = nn.relu(dense("fc1", self.width, x.reshape(len(boxes), -1)))
        return nn.relu(dense("fc2", self.width, x))


class Network(nn.Module):
    backbone: backbones.Backbone
    box_head: BoxHead
    heads: Heads

    def __call__(self, view: View) -> Logits:
        if view.image.dtype == jnp.uint8:
            features, size = self.backbone(view.image, view.size, view.extent)
        else:
            features, size = view.image, view.size // self.backbone.stride
        boxes = jnp.where(view.valid[:, None], view.boxes, 0)
        return self.heads(self.box_head(features, size, boxes), view.valid)

    @nn.nowrap
    def logits(self, params: Params, view: View) -> Logits:
        return cast(Logits, self.apply({"params": params}, view))


def build(model: ConfigDict, num_classes: int, params: Params, dtype: DTypeLike) -> Network:
    """The network of `config.model`, with a backbone as large as the one in `params`."""
    backbone = backbones.build(model.backbone, params.get("backbone"), model.pixels, dtype)
    box_head = BoxHead(backbone.stride, dtype=dtype, **model.box_head.to_dict())
    return Network(backbone, box_head, Heads(num_classes, model.stages, model.regress))
