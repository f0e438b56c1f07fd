"""The paper's COCO 2014 recipe: VGG16, 100,000 steps of 8 images, with no warm-up.

python -m data_prep.download coco2014
python main.py --config=configs/dance_coco14.py --workdir=runs/coco14
"""

from ml_collections import ConfigDict

from ovwsod_jax.configs import dance_coco17

VARIANTS = dance_coco17.VARIANTS


def get_config() -> ConfigDict:
    config = dance_coco17.get_config()
    config.data.train = "datasets/coco/annotations/instances_train2014.json"
    config.data.eval = "datasets/coco/annotations/instances_val2014.json"
    config.train.steps = 100_000
    config.optimizer.warmup = 0.0
    return config
