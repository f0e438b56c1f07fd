"""CoDet on a frozen DINOv2-small with light heads: the default for your own photographs.

    python main.py --config=configs/codet_small.py --workdir=runs/mine \\
        --config.data.train=boxes.json --config.data.captions=captions.csv

It takes minutes on two CPU cores. docs/results.md has the figures.
"""

from ml_collections import ConfigDict

from ovwsod_jax.codet.settings import defaults, variants

VARIANTS = variants(box_only={})


def get_config() -> ConfigDict:
    config = defaults()
    config.model.update(
        backbone="dinov2",
        weights="facebook/dinov2-small",
        frozen=("backbone",),
        cache_features=True,
    )
    config.model.rpn.sizes = (16, 32, 64, 128, 256)
    config.text.weights = "google/owlvit-base-patch32"
    # One scale, so that one pass of the backbone serves an image's boxes and its captions.
    config.data.update(long_side=448, caption_long_side=448)
    config.train.update(short_side=336, caption_short_side=336)
    config.eval.update(short_side=336, candidates=1000, proposals=200, score_threshold=1e-3)

    config.concepts.min_mentions = 10
    config.train.update(steps=2000, batch_size=4, box_stage_factor=1, checkpoint_every=200)
    config.train.update(box_share=0.6, repeat_threshold=0.2, object_slots=32)
    config.train.update(candidates=1000, proposals=256, regions=128)
    # In so short a run the discovery MLP would otherwise never leave its uniform start.
    config.discovery.rate_factor = 20.0
    config.optimizer.update(
        name="adamw", rate=2e-3, weight_decay=0.05, decay_biases=False, schedule="cosine"
    )
    config.optimizer.update(warmup=0.05, warmup_factor=0.1, epsilon=1e-5)
    # The first gradients are huge, and Adam would remember them for most of the run.
    config.optimizer.update(clip_norm=0.3, clip_value=0.0)
    return config
