"""The CoDet network, for one image: backbone, RPN, region head, predictor and discovery."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PyTree
from ml_collections import ConfigDict

from ovwsod_jax.codet.discovery import Discovery
from ovwsod_jax.codet.examples import View
from ovwsod_jax.codet.regions import Predictor
from ovwsod_jax.codet.rpn import Anchors, Proposals, Rpn, propose
from ovwsod_jax.nets import backbones
from ovwsod_jax.nets.box_head import BoxHead
from ovwsod_jax.nets.resnet import Res5, ResNetC4
from ovwsod_jax.nets.weights import CONSTANTS, Params
from ovwsod_jax.ops.padding import zero_outside
from ovwsod_jax.ops.roi_align import roi_align


class Scene(NamedTuple):
    """What the region head reads of an image, the map's true size, and the RPN's output."""

    features: PyTree
    size: Int[Array, " 2"]
    anchors: Anchors


class LightHead(nn.Module):
    """A feature per box on a frozen backbone: how the box sits, beside what is in it.

    The first half reads a narrowed map, as the RPN does. The second is the mean of the whole
    map in the box, since a projection that was learnt on the boxed classes loses what sets
    others apart.
    """

    stride: int
    channels: int
    bins: int
    context: float
    width: int
    dtype: DTypeLike

    def setup(self) -> None:
        self.narrow, self.narrow_norm = nn.Dense(self.channels, dtype=self.dtype), nn.LayerNorm()
        self.layout = BoxHead(
            self.stride, self.width, "mean", self.bins, self.context, 0, self.dtype
        )
        self.mean_norm = nn.LayerNorm()

    def maps(self, features: Float[Array, "h w C"], size: Int[Array, " 2"]) -> tuple[Array, Array]:
        """The narrow map and the whole one."""
        features = zero_outside(features, size).astype(self.dtype)
        return self.narrow_norm(self.narrow(features)), features

    def __call__(
        self, maps: tuple[Array, Array], size: Int[Array, " 2"], boxes: Float[Array, "R 4"]
    ) -> Float[Array, "R F"]:
        mean = roi_align(maps[1], boxes, stride=self.stride, bins=1, size=size)[:, 0, 0]
        return jnp.concatenate([self.layout(maps[0], size, boxes), self.mean_norm(mean)], axis=1)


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
        if isinstance(self.region_head, LightHead):
            maps = self.region_head.maps(features, size)
            return Scene(maps, size, self.rpn(maps[0], size))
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
        head = LightHead(backbone.stride, dtype=dtype, **model.box_head.to_dict())
    return Network(
        backbone,
        Rpn(backbone.stride, dtype=dtype, **model.rpn.to_dict()),
        head,
        Predictor(params[CONSTANTS]["classes"].shape[1]),
        Discovery(config.discovery.rule, config.discovery.guidance),
    )
