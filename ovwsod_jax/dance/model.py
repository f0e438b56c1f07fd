"""The DANCE network, for one image: backbone, pooler, box head and heads."""

from typing import cast

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from ml_collections import ConfigDict

from ovwsod_jax.dance.examples import View
from ovwsod_jax.dance.heads import Heads, Logits
from ovwsod_jax.nets import backbones
from ovwsod_jax.nets.box_head import BoxHead
from ovwsod_jax.nets.weights import Params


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
