"""The paper's VOC2007 recipe: VGG16, 25,000 steps of 8 images, 16 test views.

    python main.py --config=configs/dance_voc07.py --workdir=runs/voc07

The paper reports 58.5 mAP with MCG proposals, S2C heatmaps and Caffe weights. Unless given the
authors' files, this makes its own proposals and heatmaps: see docs/differences.md.
"""

from ml_collections import ConfigDict

from ovwsod_jax.dance.settings import defaults, head_variants

# No weights of ResNet-WS are published with DANCE, so it trains from scratch unless given some.
_WS = {
    "model.backbone": "resnet_ws",
    "model.weights": "",
    "model.pixels": "caffe",
    "model.frozen": (),
}

VARIANTS: dict[str, dict] = head_variants() | {
    "resnet_ws18": _WS | {"model.depth": 18},
    "resnet_ws50": _WS,
    # The authors' code as it was when they published their figures.
    "first_revision": {
        "optimizer.clip_norm": 0.0,
        "hgps.min_area": 0,
        "hgps.min_pixels": 50,
        "eval.tta_short_sides": (480, 576, 672, 768, 864, 960, 1056, 1152),
    },
}


def get_config() -> ConfigDict:
    config = defaults()
    config.data.train = "datasets/VOCdevkit/VOC2007/ImageSets/Main/trainval.txt"
    config.data.eval = "datasets/VOCdevkit/VOC2007/ImageSets/Main/test.txt"
    return config
