"""The paper's OV-COCO recipe: ResNet-50 C4, 90,000 steps on boxes, then 90,000 with captions.

    python -m data_prep.download coco2017
    python -m data_prep.split_ovcoco datasets/coco/annotations/instances_{train,val}2017.json
    python main.py --config=configs/codet_ovcoco.py --workdir=runs/ovcoco

The paper reports 30.6 novel and 52.3 base AP50, from MSRA's ResNet-50 and the authors' concepts.
Unless given their files, this takes the hub's and finds its own: see docs/codet.md.
"""

from ml_collections import ConfigDict

from ovwsod_jax.codet.settings import defaults, variants

VARIANTS = variants(box_only={"train.steps": 90_000})


def get_config() -> ConfigDict:
    config = defaults()
    config.data.train = "datasets/coco/annotations/instances_train2017_base.json"
    config.data.captions = "datasets/coco/annotations/captions_train2017.json"
    config.data.eval = "datasets/coco/annotations/instances_val2017_base_novel.json"
    # Scaled from the validation captions, to leave about the authors' 634 concepts.
    config.concepts.min_mentions = 170
    return config
