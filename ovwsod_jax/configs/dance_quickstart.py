"""`dance_small` on drawn scenes, at a smaller scale: what `make demo` runs.

python main.py --config=configs/dance_quickstart.py --workdir=runs/demo
"""

from ml_collections import ConfigDict

from ovwsod_jax.configs import dance_small


def get_config() -> ConfigDict:
    config = dance_small.get_config()
    config.data.update(train="scenes://train/240", eval="scenes://test/80", long_side=280)
    config.heatmaps.update(short_side=224, long_side=280)
    config.heatmaps.recipe.steps = 300
    config.train.update(short_sides=(224,), steps=300)
    config.eval.update(short_side=224, tta_short_sides=(224,))
    return config
