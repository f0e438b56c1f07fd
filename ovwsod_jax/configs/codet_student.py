"""The second stage: `codet_small`'s detector, taught by the boxes that DANCE finds.

    python main.py --config=dance_small --then=codet_student --workdir=runs/mine \\
        --config.data.train=tags.csv

It needs no proposals, and can go on to learn from captions. docs/results.md has the figures.
"""

from ml_collections import ConfigDict

from ovwsod_jax.configs import codet_small


def get_config() -> ConfigDict:
    config = codet_small.get_config()
    config.model.box_head.update(bins=5, channels=64, width=384)
    config.optimizer.rate = 3e-3
    config.loss.ignore_difficult = True
    config.train.update(box_share=1.0, empty_images=True, repeat_threshold=0.0)
    config.train.update(steps=1000, batch_size=8, candidates=600, proposals=128, regions=64)
    config.eval.update(objectness=0.3, nms_threshold=0.4, merge_above=0.6)
    return config
