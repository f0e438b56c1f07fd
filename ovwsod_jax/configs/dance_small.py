"""DANCE on a frozen DINOv2-small with light heads: the default for your own photographs.

    python main.py --config=configs/dance_small.py --config.data.train=tags.csv --workdir=runs/mine

It takes minutes on two CPU cores. docs/results.md has the figures.
"""

from ml_collections import ConfigDict

from ovwsod_jax.dance.settings import defaults, head_variants

# The paper's way to boxes: selective search, one pass, and plain heatmaps that HGPS cuts up.
_PLAIN = {
    "proposals.search.windows": False,
    "heatmaps.recipe.border": 0.0,
    "heatmaps.recipe.sure": 0.75,
    "heatmaps.recipe.unsure": 0.5,
    "heatmaps.recipe.rounds": 1,
    "heatmaps.recipe.smoothing": 0.0,
    "heatmaps.splits": 0,
    "hgps.low": 0.5,
    "hgps.high": 0.55,
    "model.box_head.channels": 96,
    "model.stages": 3,
    "model.shared_deltas": False,
    "train.sample_proposals": 256,
    "train.jittered": 0.0,
    "loss.regress_from": 0.5,
    "optimizer.rate": 1e-3,
    "eval.rescored": 0,
    "eval.nms_threshold": 0.3,
    "eval.merge_above": 0.0,
}

VARIANTS = {"plain": _PLAIN} | {name: _PLAIN | head for name, head in head_variants().items()}


def get_config() -> ConfigDict:
    config = defaults()
    config.model.update(
        backbone="dinov2", weights=config.heatmaps.weights, cache_features=True, regress=True
    )
    config.model.box_head.update(pooler="mean", bins=5, context=0.125, channels=48, width=384)
    # The heatmaps' scale, so that one pass of the backbone serves both.
    config.data.long_side = config.heatmaps.long_side
    config.train.short_sides = (config.heatmaps.short_side,)
    config.eval.update(short_side=config.heatmaps.short_side, tta=False)
    config.eval.tta_short_sides = (config.heatmaps.short_side,)

    config.model.update(stages=1, shared_deltas=True)
    config.proposals.search.update(windows=True, long_side=300, scale=50)
    config.eval.update(rescored=256, nms_threshold=0.4, merge_above=0.6)
    config.heatmaps.splits = 2
    config.hgps.update(low=0.42, high=0.5, min_share=0.15)
    config.loss.update(ignore_below=0.0, weighted=False, regress_from=0.35)
    config.train.update(steps=1000, sample_proposals=128, jittered=0.19, cluster_slots=32)
    config.train.checkpoint_every = 200
    config.optimizer.update(
        name="adamw", rate=3e-3, weight_decay=0.05, bias_rate_factor=1.0, schedule="cosine"
    )
    config.optimizer.update(warmup=0.05, warmup_factor=0.1)
    # Large enough that Adam does not blow rounding noise up into whole steps.
    config.optimizer.epsilon = 1e-4
    return config
