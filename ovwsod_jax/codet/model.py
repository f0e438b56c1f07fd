"""The CoDet network, for one image: backbone, RPN, region head, predictor and discovery."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int
from ml_collections import ConfigDict

from ovwsod_jax.codet.discovery import Discovery
from ovwsod_jax.codet.examples import View
from ovwsod_jax.codet.regions import Predictor
from ovwsod_jax.codet.rpn import Anchors, Proposals, Rpn, propose
from ovwsod_jax.nets import backbones
from ovwsod_jax.nets.box_head import BoxHead
from ovwsod_jax.nets.resnet import Res5, ResNetC4
from ovwsod_jax.nets.weights import CONSTANTS, Params
from ovwsod_jax.ops.roi_align import roi_align


class Scene(NamedTuple):
    """An image's map, the map's true size, and what the RPN makes of it."""

    features: Float[Array, "h w C"]
    size: Int[Array, " 2"]
    anchors: Anchors


class LightHead(nn.Module):
    """A feature per box on a frozen backbone: how the box sits, beside what is in it.

    The second half reads the mean of the whole width of the map, since a projection that was
    learnt on the boxed classes loses what sets the others apart.
    """

    layout: BoxHead

    @nn.compact
    def __call__(
        self, features: Float[Array, "h w C"], size: Int[Array, " 2"], boxes: Float[Array, "R 4"]
    ) -> Float[Array, "R F"]:
        layout = self.layout
        mean = roi_align(
            features.astype(layout.dtype), boxes, stride=layout.stride, bins=1, size=size
        )
        content = nn.LayerNorm(name="norm")(mean[:, 0, 0].astype(jnp.float32))
        content = nn.relu(nn.Dense(2 * layout.width, dtype=layout.dtype, name="content")(content))
        return jnp.concatenate([layout(features, size, boxes), content], axis=1)


class Network(nn.Module):
    """Use it through `bound`, inside whatever maps it over a batch."""

    backbone: backbones.Backbone
    rpn: Rpn
    region_head: Res5 | LightHead
    predictor: Predictor
    discovery: Discovery

    def look(self, view: View) -> Scene:
        if view.image.dtype == jnp.uint8:
            features, size = self.backbone(view.image, view.size, view.extent)
        else:
            features, size = view.image, view.size // self.backbone.stride
        return Scene(features, size, self.rpn(features, size))

    def describe(
        self, scene: Scene, boxes: Float[Array, "R 4"]
    ) -> tuple[Float[Array, "R D"], Float[Array, "R 4"]]:
        """The embeddings and the deltas of boxes."""
        return self.predictor(self.region_head(scene.features, scene.size, boxes))

    def candidates(
        self, view: View, candidates: int, count: int
    ) -> tuple[Proposals, Float[Array, "n D"], Float[Array, " D"]]:
        """The best proposals, their embeddings (zero in unused slots), and the whole image's."""
        scene = self.look(view)
        proposals = propose(scene.anchors, view.size, candidates, count)
        whole = jnp.append(jnp.zeros(2), view.size[::-1])
        embeddings, _ = self.describe(scene, jnp.vstack([proposals.boxes, whole]))
        return proposals, jnp.where(proposals.valid[:, None], embeddings[:-1], 0), embeddings[-1]

    def __call__(self, view: View, regions: int, group_size: int) -> None:
        """Touches every parameter, for `init`."""
        proposals, embeddings, whole = self.candidates(view, regions, regions)
        self.discovery(embeddings, proposals, jnp.stack([embeddings] * (group_size - 1)), whole)

    @nn.nowrap
    def bound(self, params: Params) -> "Network":
        return self.bind({"params": params, CONSTANTS: params[CONSTANTS]})


def build(config: ConfigDict, params: Params, dtype: DTypeLike) -> Network:
    """The network of `config`, as wide as the backbone and the class table in `params`."""
    model = config.model
    backbone = backbones.build(model.backbone, params.get("backbone"), "imagenet", dtype)
    head: Res5 | LightHead
    if isinstance(backbone, ResNetC4):
        head = Res5(8 * backbone.inner, 8 * backbone.outer, backbone.msra, dtype)
    else:
        options = model.box_head.to_dict()
        head = LightHead(BoxHead(backbone.stride, pooler="mean", dtype=dtype, **options))
    return Network(
        backbone,
        Rpn(backbone.stride, dtype=dtype, **model.rpn.to_dict()),
        head,
        Predictor(params[CONSTANTS]["classes"].shape[1]),
        Discovery(config.discovery.rule, config.discovery.guidance),
    )
