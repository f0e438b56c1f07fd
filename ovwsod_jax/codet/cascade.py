"""CenterNet2 with a cascade and masks, on a pyramid: the OV-LVIS models."""

from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray
from ml_collections import ConfigDict

from ovwsod_jax.codet import centernet
from ovwsod_jax.codet.discovery import Discovery
from ovwsod_jax.codet.examples import Truth, View
from ovwsod_jax.codet.masks import MaskHead
from ovwsod_jax.codet.network import Network, Scene
from ovwsod_jax.codet.regions import Predictor, Stage
from ovwsod_jax.codet.rpn import Proposals
from ovwsod_jax.nets import backbones
from ovwsod_jax.nets.box_head import BoxHead
from ovwsod_jax.nets.pyramids import Fpn, SimplePyramid, level_size
from ovwsod_jax.nets.weights import CONSTANTS, Params

PYRAMIDS: dict[str, type[Fpn | SimplePyramid]] = {
    "resnet50_fpn": Fpn,
    "swin": Fpn,
    "eva02": SimplePyramid,
}


class Cascade(Network):
    backbone: backbones.PyramidBackbone
    pyramid: Fpn | SimplePyramid
    centernet: centernet.CenterNet
    region_head: tuple[BoxHead, ...]
    predictor: tuple[Predictor, ...]
    discovery: tuple[Discovery, ...]
    mask_head: MaskHead | None

    stages: ClassVar[tuple[Stage, ...]] = (
        Stage(0.6, (10.0, 5.0)),
        Stage(0.7, (20.0, 10.0)),
        Stage(0.8, (30.0, 15.0)),
    )
    pools_counts: ClassVar[bool] = True

    def look(self, view: View, key: PRNGKeyArray | None = None) -> Scene:
        """Regions are pooled from the levels up to P5, and proposed from P3 to P7."""
        maps = self.pyramid(self.backbone(view.image, view.size, view.extent, key), view.extent)
        cells = self.centernet(maps[-len(centernet.RANGES) :], view.extent)
        return Scene(maps[:-2], level_size(view.extent, self.pyramid.lowest), cells)

    def propose(self, scene: Scene, view: View, candidates: int, limit: int) -> Proposals:
        return centernet.propose(scene.dense, candidates, limit)

    def objectness(self, proposals: Proposals) -> Float[Array, " R"]:
        return jnp.sqrt(nn.sigmoid(proposals.logits))

    def proposal_losses(
        self, scene: Scene, truth: Truth, key: PRNGKeyArray
    ) -> dict[str, tuple[Array, Array]]:
        cells = centernet.joined(scene.dense)
        return centernet.losses(cells, centernet.targets(cells, truth))

    def describe(
        self, scene: Scene, boxes: Float[Array, "R 4"], stage: int = 0
    ) -> tuple[Float[Array, "R D"], Float[Array, "R 4"]]:
        # The same maps, but the pyramid gets the mean of the stages' gradients and not their sum.
        maps = [
            lax.stop_gradient(x) + (x - lax.stop_gradient(x)) / len(self.stages)
            for x in scene.features
        ]
        return self.predictor[stage](self.region_head[stage](maps, scene.size, boxes))

    def discoverer(self, stage: int) -> Discovery:
        return self.discovery[stage]

    def segment(self, scene: Scene, boxes: Float[Array, "R 4"]) -> Float[Array, "R 28 28"] | None:
        return self.mask_head(scene.features, scene.size, boxes) if self.mask_head else None


def build(config: ConfigDict, params: Params, dtype: DTypeLike) -> Cascade:
    """The network of `config`, as wide as the backbone and the class table in `params`."""
    model, stages = config.model, Cascade.stages
    options = dict(drop_path=model.drop_path, remat=model.remat, **model.eva.to_dict())
    pyramid = PYRAMIDS[model.backbone](model.pyramid_channels, dtype)
    stride, width = 2**pyramid.lowest, params[CONSTANTS]["classes"].shape[1]
    return Cascade(
        backbones.build(model.backbone, params.get("backbone"), dtype=dtype, msra=False, **options),
        pyramid,
        centernet.CenterNet(dtype),
        tuple(BoxHead(stride, model.box_head.width, "pyramid", dtype=dtype) for _ in stages),
        tuple(Predictor(width) for _ in stages),
        tuple(Discovery(config.discovery.rule, config.discovery.guidance) for _ in stages),
        MaskHead(stride, model.mask_channels, dtype) if model.mask_channels else None,
    )
