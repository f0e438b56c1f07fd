"""The CoDet authors' checkpoints, and the box-supervised ones of Detic that they start from."""

from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from ovwsod_jax.codet.cascade import PYRAMIDS
from ovwsod_jax.codet.centernet import RANGES
from ovwsod_jax.codet.model import stage_count
from ovwsod_jax.codet.settings import check, is_cascade
from ovwsod_jax.codet.start import initialiser
from ovwsod_jax.data import class_names
from ovwsod_jax.engine import start
from ovwsod_jax.engine.method import Imported
from ovwsod_jax.nets import backbones, layouts
from ovwsod_jax.nets.layouts import Layout, Rule
from ovwsod_jax.nets.weights import CONSTANTS, Tensors
from ovwsod_jax.settings import require

# The text tower, ImageNet's classifier, second names of the discovery MLP, and tables of training.
_IGNORED = (
    r"text_encoder\..*|backbone\.bottom_up\.base\.fc\.\w+|.*\.weight_transform\.[02]\.\w+"
    r"|.*\.freq_weight|.*\.cell_anchors\.\d+"
)


def layout(config: ConfigDict, tensors: Tensors) -> Layout:
    """A box-supervised model has no discovery MLP and no concepts."""
    rules = backbones.KINDS[config.model.backbone].layout(tensors)
    rules |= _cascade(config) if is_cascade(config) else _rpn()
    numbers = range(stage_count(config))
    stages = (
        {f"_{i}": f"roi_heads.box_predictor.{i}" for i in numbers}
        if is_cascade(config)
        else {"": "roi_heads.box_predictor"}
    )
    captioned = any(name.endswith("detection_weight") for name in tensors.names)
    for ours, theirs in stages.items():
        rules |= layouts.layer(f"predictor{ours}/embedding", f"{theirs}.cls_score.linear")
        rules |= layouts.layer(f"predictor{ours}/box1", f"{theirs}.bbox_pred.0")
        rules |= layouts.layer(f"predictor{ours}/box2", f"{theirs}.bbox_pred.2")
        for name in ("fc1", "fc2") if captioned and config.discovery.rule == "mlp" else ():
            rules |= layouts.layer(f"discovery{ours}/{name}", f"{theirs}.{name}")
    tables = (
        dict(classes="detection_weight", concepts="zs_weight")
        if captioned
        else dict(classes="zs_weight")
    )
    for ours, name in tables.items():
        # Every stage holds a copy, whose last column is background.
        names = [f"{theirs}.cls_score.{name}" for theirs in stages.values()]
        rules[f"{CONSTANTS}/{ours}"] = Rule(names, lambda *each: np.stack(each)[0, :, :-1].T)
    return rules


def _rpn(theirs: str = "proposal_generator.rpn_head") -> Layout:
    return (
        layouts.layer("rpn/conv", f"{theirs}.conv")
        | layouts.pointwise("rpn/logits", f"{theirs}.objectness_logits")
        | layouts.pointwise("rpn/deltas", f"{theirs}.anchor_deltas")
    )


def _cascade(config: ConfigDict) -> Layout:
    ours, theirs = "centernet/tower", "proposal_generator.centernet_head"
    scales = [f"{theirs}.scales.{i}.scale" for i in range(len(RANGES))]
    rules = PYRAMIDS[config.model.backbone].layout()
    rules["centernet/scales"] = Rule(scales, lambda *each: np.concatenate(each))
    rules |= layouts.layer(f"{ours}/heat", f"{theirs}.agn_hm")
    rules |= layouts.layer(f"{ours}/distances", f"{theirs}.bbox_pred")
    for i in range(4):
        rules |= layouts.layer(f"{ours}/conv{i}", f"{theirs}.bbox_tower.{3 * i}")
        rules |= layouts.norm(f"{ours}/norm{i}", f"{theirs}.bbox_tower.{3 * i + 1}")
    for i in range(stage_count(config)):
        head = f"roi_heads.box_head.{i}"
        rules |= layouts.box_head(f"region_head_{i}", f"{head}.fc1", f"{head}.fc2")
    if config.model.mask_channels:
        for i in range(4):
            rules |= layouts.layer(f"mask_head/conv{i}", f"roi_heads.mask_head.mask_fcn{i + 1}")
        rules |= layouts.upsampling("mask_head/up", "roi_heads.mask_head.deconv")
        rules |= layouts.pointwise("mask_head/logits", "roi_heads.mask_head.predictor")
    return rules


def convert(config: ConfigDict, tensors: Tensors, names: Path | None) -> Imported:
    """For a box-supervised model it also sets `train.box_share`."""
    check(config)
    require(config.model.backbone != "dinov2", "none of the authors' models has a DINOv2")
    rules = layout(config, tensors)
    params = layouts.read(tensors, rules, _IGNORED)
    tables = {name: params[CONSTANTS].get(name) for name in ("classes", "concepts")}
    wanted = start.shapes(initialiser(config, params))
    wanted[CONSTANTS] |= tables
    layouts.check_shapes(tensors, rules, params, wanted)
    if tables["concepts"] is None:
        config.train.box_share = 1.0
    classes = class_names.of_checkpoint(len(tables["classes"]), names, class_names.COCO)
    return Imported(params, classes, class_names.OVCOCO_BASE if classes == class_names.COCO else ())
