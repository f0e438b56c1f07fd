"""The paper's COCO 2017 recipe: VGG16, 150,000 steps of 8 images.

python -m data_prep.download coco2017
python main.py --config=configs/dance_coco17.py --workdir=runs/coco17
"""

from ml_collections import ConfigDict

from ovwsod_jax.configs import dance_voc07

VARIANTS = dict(dance_voc07.VARIANTS)
VARIANTS["wsddn"] = VARIANTS["wsddn"] | {"eval.nms_threshold": 0.3}


def get_config() -> ConfigDict:
    config = dance_voc07.get_config()
    config.data.train = "datasets/coco/annotations/instances_train2017.json"
    config.data.eval = "datasets/coco/annotations/instances_val2017.json"
    config.train.steps = 150_000
    config.optimizer.update(drops=(0.7,), warmup_factor=1 / 1500)
    config.eval.corloc = False
    config.check.classes = 80
    return config
