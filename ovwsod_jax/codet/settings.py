"""CoDet's part of a config: its defaults, which are the paper's, and their limits."""

from ml_collections import ConfigDict

from ovwsod_jax import settings
from ovwsod_jax.settings import one_of, require, within

_CASCADES = ("resnet50_fpn", "swin", "eva02")


def defaults() -> ConfigDict:
    """The paper's OV-COCO recipe, both stages. docs/configuration.md explains each field."""
    config = settings.defaults()
    config.method = "codet"
    config.data.update(captions="", long_side=1333, caption_long_side=667)
    config.model.update(
        backbone="resnet50",
        weights="timm/resnet50.a1_in1k",
        frozen=("backbone/stem", "backbone/res2"),
        cache_features=False,
        rpn=ConfigDict(dict(sizes=(32, 64, 128, 256, 512), ratios=(0.5, 1.0, 2.0))),
        box_head=ConfigDict(dict(bins=4, context=0.125, channels=96, width=256)),
        pyramid_channels=256,
        mask_channels=0,
        drop_path=0.0,
        remat=False,
        square=0,
        eva=ConfigDict(dict(head_width=64, window=32)),
    )
    config.text = ConfigDict(
        dict(
            weights="openai/clip-vit-base-patch32", prompt="a {}", classes_file="", concepts_file=""
        )
    )
    config.concepts = ConfigDict(dict(names=(), file="", wordnet_folder="", min_mentions=20))
    config.discovery = ConfigDict(
        dict(rule="mlp", guidance="l1", group_size=2, regions=32, rate_factor=0.1)
    )
    config.loss = ConfigDict(
        dict(captions=0.1, image_text=1.0, near=0.125, far=1.25, mask_mentioned=False)
    )
    config.loss.update(federated=0, listed_counts=True, ignore_difficult=False)
    config.train.update(
        steps=180_000,
        box_share=0.5,
        box_stage_factor=2,
        box_stage_side=0,
        box_stage_warmup=1.0,
        backbone_rate_factor=1.0,
        caption_ratio=4,
        block_size=2,
        caption_block_size=8,
        short_side=800,
        caption_short_side=400,
        jitter=(0.0, 0.0),
        caption_jitter=(0.0, 0.0),
        class_groups=True,
        empty_images=False,
        repeat_threshold=0.0,
        object_slots=100,
        vertex_slots=256,
        candidates=12_000,
        proposals=2000,
        anchors=256,
        regions=512,
    )
    config.optimizer.update(rate=0.02, weight_decay=1e-4, decay_biases=True, bias_rate_factor=1.0)
    config.optimizer.update(clip_norm=0.0, clip_value=1.0)
    config.optimizer.update(drops=(2 / 3, 8 / 9), warmup=1 / 90, warmup_factor=1e-3)
    config.eval.update(
        short_side=800,
        candidates=6000,
        proposals=1000,
        objectness=0.0,
        score_threshold=0.05,
        nms_threshold=0.5,
        detections=100,
        corloc=False,
        cover_images=1000,
        masks=True,
    )
    config.check.update(classes=80, concepts=634)
    return config


def variants(box_only: dict[str, float]) -> dict[str, dict]:
    """The box-supervised stage and the paper's ablations, for a config's VARIANTS."""
    return {
        "box": {"train.box_share": 1.0} | box_only,
        "no_guidance": {"discovery.guidance": "none"},
        "group4": {"discovery.group_size": 4},
        "group8": {"discovery.group_size": 8},
        **{rule: {"discovery.rule": rule} for rule in ("heuristic", "region_word", "max_size")},
    }


def is_cascade(config: ConfigDict) -> bool:
    """Whether the backbone feeds a pyramid, and so CenterNet2. The others feed Faster R-CNN."""
    return config.model.backbone in _CASCADES


def box_steps(config: ConfigDict) -> int:
    """The length of the box-supervised stage. The CoDet stage takes the other steps."""
    return round(config.train.box_share * config.train.steps)


def uses_captions(config: ConfigDict) -> bool:
    return box_steps(config) < config.train.steps


def scale(config: ConfigDict, factor: int) -> None:
    """CoDet's part in `settings.scale`: an image's far negatives keep their weight in all."""
    train = config.train
    images = train.batch_size * train.caption_ratio
    if (far := images - train.caption_block_size) > 0:
        config.loss.far *= max(images // factor - train.caption_block_size, 0) / far


def check(config: ConfigDict) -> None:
    one_of(config, "model.backbone", "resnet50", "dinov2", *_CASCADES)
    one_of(config, "discovery.rule", "mlp", "heuristic", "region_word", "max_size")
    one_of(config, "discovery.guidance", "l1", "l2", "none")
    within(config, 0, None, "model.box_head.context discovery.rate_factor")
    within(config, 0, None, "loss.captions loss.image_text loss.near loss.far eval.cover_images")
    within(config, 1, None, "model.box_head.channels")
    within(config, 0.01, None, "model.rpn.ratios")
    within(config, 1, None, "model.rpn.sizes model.box_head.bins model.box_head.width")
    within(config, 1, None, "concepts.min_mentions discovery.regions train.object_slots")
    within(config, 1, None, "train.box_stage_factor train.caption_ratio train.block_size")
    within(config, 1, None, "train.caption_block_size train.candidates train.proposals")
    within(config, 1, None, "eval.candidates eval.proposals eval.detections")
    within(config, 2, None, "discovery.group_size train.anchors")
    within(config, 4, None, "train.regions")
    within(config, 16, None, "train.short_side train.caption_short_side eval.short_side")
    within(config, 16, None, "data.long_side data.caption_long_side")
    within(
        config, 0, 1, "train.box_share train.repeat_threshold eval.nms_threshold eval.objectness"
    )
    model, train, group = config.model, config.train, config.discovery.group_size
    require(model.rpn.sizes and model.rpn.ratios, "model.rpn needs at least one size and one ratio")
    require("{}" in config.text.prompt, "text.prompt needs {} where the name goes")
    require(
        not (config.concepts.names and config.concepts.file),
        "give concepts.names or concepts.file, not both",
    )
    if uses_captions(config):
        images = train.batch_size * train.caption_ratio
        require(
            images % group == 0 and train.caption_block_size % group == 0,
            f"discovery.group_size, {group}, must divide train.caption_block_size and the {images} "
            "captioned images of a step (train.batch_size x train.caption_ratio)",
        )
    _check_cascade(config)
    if model.cache_features:
        needs = "model.cache_features needs"
        require(model.backbone == "dinov2" and model.weights, f"{needs} a pretrained dinov2")
        require("backbone" in model.frozen, f"{needs} 'backbone' in model.frozen")
        require(not train.box_stage_side, f"{needs} one scale, and so no train.box_stage_side")


def _check_cascade(config: ConfigDict) -> None:
    within(config, 0, None, "model.mask_channels model.square loss.federated train.box_stage_side")
    within(config, 0, None, "train.backbone_rate_factor")
    within(config, 1, None, "train.box_stage_warmup model.eva.window check.concepts")
    within(config, 0, 8, "train.jitter train.caption_jitter")
    within(config, 0, 0.99, "model.drop_path")
    within(config, 16, None, "train.vertex_slots")
    model, train = config.model, config.train
    for name in ("jitter", "caption_jitter"):
        ordered = len(train[name]) == 2 and train[name][0] <= train[name][1]
        require(ordered, f"train.{name} needs a lowest and a highest factor, such as 0.1,2")
        require(model.backbone != "dinov2" or not any(train[name]), f"dinov2 takes no train.{name}")
    for name, value, step in (
        ("pyramid_channels", model.pyramid_channels, 32),
        ("eva.head_width", model.eva.head_width, 4),
    ):
        require(value > 0 and value % step == 0, f"model.{name} must be a multiple of {step}")
    needs = f"one of the backbones {', '.join(_CASCADES)}"
    require(is_cascade(config) or not model.mask_channels, f"model.mask_channels needs {needs}")
    require(
        not (is_cascade(config) and config.loss.ignore_difficult),
        "loss.ignore_difficult needs the backbone resnet50 or dinov2",
    )
    if model.square:
        longest = [config.data.long_side]
        longest += [train.short_side, train.box_stage_side] * any(train.jitter)
        longest += [
            train.caption_short_side if any(train.caption_jitter) else config.data.caption_long_side
        ]
        require(
            model.square % 64 == 0 and model.square >= max(longest),
            f"model.square must be a multiple of 64, and hold the longest side, {max(longest)}",
        )
