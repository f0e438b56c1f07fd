"""`codet_small` on drawn scenes. Stars and wedges are never boxed, and only captions name them.

python main.py --config=configs/codet_quickstart.py --workdir=runs/codet
"""

from ml_collections import ConfigDict

from ovwsod_jax.configs import codet_small

VARIANTS = codet_small.VARIANTS


def get_config() -> ConfigDict:
    config = codet_small.get_config()
    config.data.update(
        train="scenes://boxes/200", captions="scenes://captions/300", eval="scenes://coco_test/100"
    )
    config.concepts.names = ("ball", "flower", "star", "tile", "wedge")
    config.data.update(long_side=280, caption_long_side=280)
    config.train.update(short_side=224, caption_short_side=224, steps=800)
    config.eval.short_side = 224
    config.model.rpn.sizes = (64, 96, 128)
    return config
