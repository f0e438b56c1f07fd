"""The paper's OV-LVIS recipe on EVA02-L: 90,000 steps with captions, and no box-supervised stage.

    python main.py --config=configs/codet_ovlvis_eva02l.py --workdir=runs/ovlvis_eva02l

The data is that of codet_ovlvis_r50, and the weights are BAAI's file, which you put in weights/.
The paper reports 37.0 novel and 44.7 overall mask AP on 16 GPUs.
"""

from ml_collections import ConfigDict

from ovwsod_jax.configs import codet_ovlvis_r50

VARIANTS = codet_ovlvis_r50.VARIANTS


def get_config() -> ConfigDict:
    config = codet_ovlvis_r50.get_config()
    config.data.long_side = 1024
    config.model.update(backbone="eva02", weights="weights/eva02_L_pt_m38m_p14to16.pt")
    config.model.update(drop_path=0.4, remat=True, square=1280)
    config.train.update(steps=90_000, box_share=0.0, backbone_rate_factor=0.25)
    config.train.update(batch_size=16, caption_ratio=8, block_size=2, caption_block_size=16)
    config.train.update(short_side=1280, box_stage_side=0, caption_short_side=640)
    return config
