"""DANCE's part of a config: its defaults, which are the paper's, and their limits."""

from typing import Any

from ml_collections import ConfigDict

from ovwsod_jax import settings
from ovwsod_jax.settings import one_of, require, within


def defaults() -> ConfigDict:
    """The paper's VOC2007 recipe. docs/configuration.md explains each field."""
    config = settings.defaults()
    config.method = "dance"
    config.data.long_side = 4000
    config.model.update(
        backbone="vgg16",
        weights="timm/vgg16.tv_in1k",
        pixels="imagenet",
        frozen=("backbone",),
        cache_features=False,
        box_head=ConfigDict(dict(pooler="max", bins=7, context=0.0, channels=0, width=4096)),
        depth=50,
        base="wsbdn",
        teacher="clusters",
        stages=3,
        regress=False,
        shared_deltas=False,
    )
    config.proposals = ConfigDict(
        dict(
            train_file="",
            eval_file="",
            search=dict(long_side=500, scale=100, quality=False, windows=False),
            limit=4000,
        )
    )
    config.heatmaps = ConfigDict(
        dict(
            file="",
            weights="facebook/dinov2-small",
            short_side=336,
            long_side=448,
            recipe=dict(steps=600, top_share=0.02, sharpness=10.0, walk=3, border=0.4),
            splits=0,
        )
    )
    config.heatmaps.recipe.update(sure=0.62, unsure=0.48, rounds=2, smoothing=330.0)
    config.hgps = ConfigDict(
        dict(low=0.3, high=0.8, enlarge=1.2, min_area=40, min_pixels=0, min_share=0.0)
    )
    config.loss = ConfigDict(dict(ignore_below=0.1, weighted=True, ncs=True, regress_from=0.5))
    config.votes = ConfigDict(
        dict(threshold=0.5, loose_threshold=0.2, loose_classes=("person",), ramp=0)
    )
    config.train.update(
        short_sides=tuple(range(480, 1153, 32)), block_size=2, sample_proposals=0, cluster_slots=128
    )
    config.train.jittered = 0.0
    config.eval.update(
        short_side=800,
        score_threshold=1e-5,
        nms_threshold=0.3,
        detections=100,
        rescored=0,
        tta=True,
        tta_short_sides=(480, 576, 688, 768, 864, 960, 1056, 1152),
        tta_score_threshold=1e-8,
    )
    return config


def head_variants() -> dict[str, dict[str, Any]]:
    """The paper's heads and its three parts, with its losses, for a config's VARIANTS."""
    dance = {
        "model.stages": 3,
        "model.regress": False,
        "loss.ignore_below": 0.1,
        "loss.weighted": True,
    }
    regress = {"model.stages": 4, "model.regress": True}
    alone = {"model.stages": 0, "eval.score_threshold": 1e-9, "eval.nms_threshold": 0.5}
    hgps = dance | {"model.base": "wsddn", "loss.ncs": False}
    # A slot then holds a tag, and no image of VOC or COCO has more.
    oicr = hgps | {"model.teacher": "oicr", "train.cluster_slots": 20}
    pcl = oicr | {"model.teacher": "pcl"}
    return {
        "wsddn": oicr | alone,
        "wsbdn": dance | alone,
        "oicr": oicr,
        "oicr_regress": oicr | regress,
        "pcl": pcl,
        "pcl_regress": pcl | regress,
        "mist": oicr | {"model.teacher": "mist", "model.regress": True},
        "slv": oicr | regress | {"model.teacher": "slv"},
        "hgps": hgps,
        "hgps_wsbdn": dance | {"loss.ncs": False},
        "dance": dance,
        "regress": dance | regress,
    }


def scale(config: ConfigDict, factor: int) -> None:
    """DANCE's part in `settings.scale`."""
    config.votes.ramp = -(-config.votes.ramp // factor)


def check(config: ConfigDict) -> None:
    one_of(config, "model.backbone", "vgg16", "resnet_ws", "dinov2")
    one_of(config, "model.base", "wsbdn", "wsddn")
    one_of(config, "model.teacher", "clusters", "oicr", "pcl", "mist", "slv")
    within(config, 0, 0.99, "votes.threshold votes.loose_threshold")
    within(config, 0, None, "votes.ramp")
    one_of(config, "model.pixels", "imagenet", "caffe")
    one_of(config, "model.box_head.pooler", "max", "mean")
    within(config, 0, None, "model.stages model.box_head.channels model.box_head.context")
    within(config, 0, None, "train.sample_proposals heatmaps.recipe.walk eval.rescored")
    within(config, 0, 0.5, "train.jittered")
    within(config, 0, None, "heatmaps.recipe.border heatmaps.recipe.smoothing heatmaps.splits")
    within(config, 0.01, 1, "loss.regress_from")
    within(config, 1, None, "model.box_head.bins model.box_head.width proposals.limit hgps.enlarge")
    within(config, 1, None, "train.block_size train.cluster_slots eval.detections")
    within(config, 1, None, "heatmaps.recipe.steps heatmaps.recipe.rounds proposals.search.scale")
    within(
        config, 16, None, "train.short_sides eval.short_side eval.tta_short_sides data.long_side"
    )
    within(config, 16, None, "heatmaps.short_side heatmaps.long_side proposals.search.long_side")
    within(config, 0, 1, "hgps.low hgps.high hgps.min_share loss.ignore_below eval.nms_threshold")
    within(config, 0, 1, "heatmaps.recipe.top_share heatmaps.recipe.sure heatmaps.recipe.unsure")
    model, scales = config.model, config.train.short_sides
    require(len(scales) > 0, "train.short_sides needs at least one value")
    require(config.hgps.low <= config.hgps.high, "hgps.low cannot be above hgps.high")
    require(model.stages or not model.regress, "model.regress needs model.stages of at least 1")
    require(model.depth in (18, 34, 50, 101, 152), "model.depth must be 18, 34, 50, 101 or 152")
    require(
        model.base == "wsddn" or model.teacher == "clusters",
        f"WSBDN learns from clusters, so model.teacher={model.teacher} needs model.base=wsddn",
    )
    require(model.teacher != "slv" or model.stages > 1, "SLV needs model.stages of at least 2")
    if model.cache_features:
        needs = "model.cache_features needs"
        require(model.backbone == "dinov2" and model.weights, f"{needs} a pretrained dinov2")
        require("backbone" in model.frozen, f"{needs} 'backbone' in model.frozen")
        one_scale = set(scales) == {config.eval.short_side}
        require(one_scale, f"{needs} one scale, the same in train.short_sides and eval.short_side")
