"""The paper's VOC2012 recipe, for which it reports 55.6 mAP.

    python main.py --config=configs/dance_voc12.py --workdir=runs/voc12

The test labels are not public: upload the work directory's results.tar.gz to the VOC server.
"""

from ml_collections import ConfigDict

from ovwsod_jax.configs import dance_voc07

VARIANTS = dance_voc07.VARIANTS


def get_config() -> ConfigDict:
    config = dance_voc07.get_config()
    config.data.train = "datasets/VOCdevkit/VOC2012/ImageSets/Main/trainval.txt"
    config.data.eval = "datasets/VOCdevkit/VOC2012/ImageSets/Main/test.txt"
    config.train.steps = 60_000
    config.eval.metric = "voc12"
    return config
