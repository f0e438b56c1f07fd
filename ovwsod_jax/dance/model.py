"""The DANCE network: backbone, pooler, box head and heads."""

from collections.abc import Callable
from typing import Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float
from ml_collections import ConfigDict

from ovwsod_jax.dance.examples import View, make_view
from ovwsod_jax.dance.heads import Heads, Logits
from ovwsod_jax.engine import start
from ovwsod_jax.nets import backbones
from ovwsod_jax.nets.box_head import BoxHead
from ovwsod_jax.nets.weights import CONSTANTS, Params


class Network(nn.Module):
    backbone: backbones.Backbone
    box_head: BoxHead
    heads: Heads

    def __call__(self, view: View) -> Logits:
        return self.heads(self.box_head(*self._look(view)), view.valid)

    def _look(self, view: View) -> tuple[Array, Array, Array]:
        """The arguments of the box head."""
        if view.image.dtype == jnp.uint8:
            features, size = self.backbone(view.image, view.size, view.extent)
        else:
            features, size = view.image, view.size // self.backbone.stride
        return features, size, jnp.where(view.valid[:, None], view.boxes, 0)

    @nn.nowrap
    def scorer(self, params: Params, view: View) -> Callable[[Array, Array], tuple[Array, Array]]:
        """From any boxes in the view, and which are valid, to the last stage's scores and boxes."""
        network = self._bound(params)
        features, size, _ = network._look(view)

        def score(boxes: Float[Array, "R 4"], valid: Bool[Array, " R"]) -> tuple[Array, Array]:
            x = network.box_head(features, size, jnp.where(valid[:, None], boxes, 0))
            return self.heads.predictions(network.heads(x, valid), boxes, valid)

        return score

    @nn.nowrap
    def logits(self, params: Params, view: View) -> Logits:
        return self._bound(params)(view)

    @nn.nowrap
    def batch_logits(self, params: Params, views: View, packed: bool) -> Logits:
        """Those of each image. If `packed`, the box head skips most empty proposal slots."""

        def pool(view: View) -> Float[Array, "R F"]:
            network = self._bound(params)
            return network.box_head.pool(*network._look(view))

        pooled = jax.vmap(pool)(views)
        rows = pooled.reshape(views.valid.size, -1), views.valid.ravel() if packed else None
        x = self._bound(params).box_head.mix(*rows).reshape(*views.valid.shape, -1)
        return jax.vmap(lambda x, valid: self._bound(params).heads(x, valid, fused=True))(
            x, views.valid
        )

    @nn.nowrap
    def _bound(self, params: Params) -> Self:
        return self.bind({"params": params, CONSTANTS: params.get(CONSTANTS, {})})


def build(model: ConfigDict, num_classes: int, params: Params, dtype: DTypeLike) -> Network:
    """The network of `config.model`, with a backbone as large as the one in `params`."""
    options = {"pixels": model.pixels}
    if model.backbone == "resnet_ws":
        options["depth"] = model.depth
    backbone = backbones.build(model.backbone, params.get("backbone"), dtype=dtype, **options)
    box_head = BoxHead(backbone.stride, dtype=dtype, **model.box_head.to_dict())
    return Network(backbone, box_head, heads(model, num_classes))


def heads(model: ConfigDict, num_classes: int) -> Heads:
    first = 1 if model.teacher == "mist" else model.stages
    regressed = tuple(range(first, model.stages + 1)) if model.regress else ()
    return Heads(num_classes, model.stages, regressed, model.base == "wsbdn", model.shared_deltas)


def initialiser(network: Network) -> start.Init:
    size = (4 * network.backbone.stride,) * 2
    view = make_view(np.zeros((*size, 3), np.uint8), size, size, np.zeros((1, 4)), (*size, 1))
    return lambda key: network.init(key, view)
