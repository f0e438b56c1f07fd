"""Faster R-CNN on one map: the OV-COCO model, and the light one on DINOv2."""

from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PRNGKeyArray
from ml_collections import ConfigDict

from ovwsod_jax.codet import rpn
from ovwsod_jax.codet.discovery import Discovery
from ovwsod_jax.codet.examples import Truth, View
from ovwsod_jax.codet.network import Network, Scene
from ovwsod_jax.codet.regions import Predictor, Stage
from ovwsod_jax.codet.rpn import Proposals, Rpn
from ovwsod_jax.nets import backbones
from ovwsod_jax.nets.box_head import BoxHead
from ovwsod_jax.nets.resnet import Res5, ResNetC4
from ovwsod_jax.nets.weights import CONSTANTS, Params
from ovwsod_jax.ops.padding import zero_outside
from ovwsod_jax.ops.roi_align import roi_align
from ovwsod_jax.ops.sampling import sample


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


class FasterRcnn(Network):
    """`anchors` is how many of an image's anchors its losses sample."""

    backbone: backbones.Backbone
    rpn: Rpn
    region_head: Res5 | LightHead
    predictor: Predictor
    discovery: Discovery
    anchors: int

    stages: ClassVar[tuple[Stage, ...]] = (Stage(0.5, (10.0, 5.0)),)
    pools_counts: ClassVar[bool] = False

    def look(self, view: View, key: PRNGKeyArray | None = None) -> Scene:
        if view.image.dtype == jnp.uint8:
            features, size = self.backbone(view.image, view.size, view.extent)
        else:
            features, size = view.image, view.size // self.backbone.stride
        if isinstance(self.region_head, LightHead):
            maps = self.region_head.maps(features, size)
            return Scene(maps, size, self.rpn(maps[0], size))
        return Scene(features, size, self.rpn(features, size))

    def propose(self, scene: Scene, view: View, candidates: int, limit: int) -> Proposals:
        return rpn.propose(scene.dense, view.size, candidates, limit)

    def objectness(self, proposals: Proposals) -> Float[Array, " R"]:
        return nn.sigmoid(proposals.logits)

    def proposal_losses(
        self, scene: Scene, truth: Truth, key: PRNGKeyArray
    ) -> dict[str, tuple[Array, Array]]:
        drawn = sample(key, *rpn.label(scene.dense, truth), self.anchors, self.anchors // 2)
        features = scene.features[0] if isinstance(self.region_head, LightHead) else scene.features
        outputs = self.rpn.at(features, scene.size, drawn.chosen)
        objectness, error = rpn.losses(scene.dense.boxes[drawn.chosen], *outputs, truth, drawn)
        count = jnp.array(self.anchors)
        return {"loss_rpn_cls": (objectness, count), "loss_rpn_loc": (error, count)}

    def describe(
        self, scene: Scene, boxes: Float[Array, "R 4"], stage: int = 0
    ) -> tuple[Float[Array, "R D"], Float[Array, "R 4"]]:
        return self.predictor(self.region_head(scene.features, scene.size, boxes))

    def discoverer(self, stage: int) -> Discovery:
        return self.discovery


def build(config: ConfigDict, params: Params, dtype: DTypeLike) -> FasterRcnn:
    """The network of `config`, as wide as the backbone and the class table in `params`."""
    model = config.model
    backbone = backbones.build(model.backbone, params.get("backbone"), dtype=dtype)
    head: Res5 | LightHead
    if isinstance(backbone, ResNetC4):
        head = Res5(8 * backbone.inner, 8 * backbone.outer, backbone.msra, dtype)
    else:
        head = LightHead(backbone.stride, dtype=dtype, **model.box_head.to_dict())
    return FasterRcnn(
        backbone,
        Rpn(backbone.stride, dtype=dtype, **model.rpn.to_dict()),
        head,
        Predictor(params[CONSTANTS]["classes"].shape[1]),
        Discovery(config.discovery.rule, config.discovery.guidance),
        config.train.anchors,
    )
