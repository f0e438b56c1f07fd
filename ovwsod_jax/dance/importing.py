"""The DANCE authors' checkpoints, and their ImageNet weights."""

from pathlib import Path

import jax.numpy as jnp
from ml_collections import ConfigDict

from ovwsod_jax.dance import model
from ovwsod_jax.dance.heads import Heads
from ovwsod_jax.dance.settings import check
from ovwsod_jax.data import class_names
from ovwsod_jax.engine import start
from ovwsod_jax.engine.method import Imported
from ovwsod_jax.nets import backbones, layouts
from ovwsod_jax.nets.layouts import Layout
from ovwsod_jax.nets.weights import Tensors
from ovwsod_jax.settings import require

# ImageNet's classifier, and the state of Caffe's optimiser.
_OF_PRETRAINING = r"(.*[._])?(fc8|pred|fc1000)[._].*|.*_momentum"


def heads_layout(heads: Heads) -> Layout:
    base = "roi_heads.box_predictor" + "_0" * bool(heads.stages)
    rules = layouts.layer("heads/classes0", f"{base}.cls_score")
    rules |= layouts.layer("heads/regions", f"{base}.{'wgt' if heads.background else 'det'}_score")
    for k in range(1, heads.stages + 1):
        rules |= layouts.layer(f"heads/classes{k}", f"roi_heads.box_refinery_{k}.cls_score")
    for k in heads.regressed:
        rules |= layouts.layer(f"heads/deltas{k}", f"roi_heads.box_refinery_{k}.bbox_pred")
    return rules


def convert(config: ConfigDict, tensors: Tensors, names: Path | None) -> Imported:
    """It also sets `model.pixels`, since all of their models take Caffe's."""
    check(config)
    settings = config.model
    require(settings.backbone != "dinov2", "the authors' models have a VGG16 or a ResNet-WS")
    settings.pixels = "caffe"
    is_detector = any("box_predictor" in name or "box_refinery" in name for name in tensors.names)
    layout = backbones.KINDS[settings.backbone].layout(tensors)
    if is_detector:
        layout |= layouts.box_head("box_head", "roi_heads.box_head.fc1", "roi_heads.box_head.fc2")
        layout |= heads_layout(model.heads(settings, 1))
    params = layouts.read(tensors, layout, "" if is_detector else _OF_PRETRAINING)
    count = (
        params["heads"]["classes0"]["kernel"].shape[-1] - (settings.base == "wsbdn")
        if is_detector
        else 1
    )
    wanted = start.shapes(model.initialiser(model.build(settings, count, params, jnp.float32)))
    layouts.check_shapes(tensors, layout, params, wanted)
    if not is_detector:
        return Imported(params, None)
    return Imported(
        params, class_names.of_checkpoint(count, names, class_names.VOC, class_names.COCO)
    )
