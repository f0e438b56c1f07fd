"""The paper's VOC2007 recipe: VGG16, 25,000 steps of 8 images, 16 test views.

    python main.py --config=configs/dance_voc07.py --workdir=runs/voc07

The paper reports 58.5 mAP with MCG proposals, S2C heatmaps and Caffe weights. Unless given the
authors' files, this makes its own proposals and heatmaps: see docs/dance.md.
"""

from ml_collections import ConfigDict

from ovwsod_jax.dance.settings import defaults

VARIANTS = {
    "regress": {"model.stages": 4, "model.regress": True},
    "wsbdn": {"model.stages": 0, "eval.score_threshold": 1e-9, "eval.nms_threshold": 0.5},
}


def get_config() -> ConfigDict:
    config = defaults()
    config.data.train = "datasets/VOCdevkit/VOC2007/ImageSets/Main/trainval.txt"
    config.data.eval = "datasets/VOCdevkit/VOC2007/ImageSets/Main/test.txt"
    return config
