"""The paper's OV-LVIS recipe on Swin-B, with 180,000 steps in each stage.

    python main.py --config=configs/codet_ovlvis_swinb.py --workdir=runs/ovlvis_swinb

The data is that of codet_ovlvis_r50.
The paper reports 29.4 novel and 39.2 overall mask AP on 8 GPUs.
"""

from ml_collections import ConfigDict

from ovwsod_jax.configs import codet_ovlvis_r50

VARIANTS = codet_ovlvis_r50.VARIANTS | {"box": {"train.box_share": 1.0, "train.steps": 180_000}}


def get_config() -> ConfigDict:
    config = codet_ovlvis_r50.get_config()
    config.model.update(backbone="swin", weights="timm/swin_base_patch4_window7_224.ms_in22k")
    config.model.update(drop_path=0.3, remat=True)
    config.train.update(steps=360_000, batch_size=16, block_size=4, caption_block_size=16)
    config.train.update(short_side=896, box_stage_side=0, caption_short_side=448)
    config.optimizer.update(rate=1e-4, warmup=1 / 180)
    return config
