"""The paper's OV-LVIS recipe on ResNet-50: CenterNet2 with masks, 90,000 steps in each stage.

    python -m data_prep.download coco2017 lvis
    python -m data_prep.split_ovlvis datasets/lvis/lvis_v1_train.json
    python -m data_prep.cc3m datasets/cc3m/Train_GCC-training.tsv datasets/cc3m/images
    python main.py --config=configs/codet_ovlvis_r50.py --workdir=runs/ovlvis_r50

The paper reports 23.4 novel and 30.7 overall mask AP on 8 GPUs, from MIIL's ImageNet-21k weights.
Unless given that file, this takes the hub's ImageNet-1k ones: see docs/codet.md.
"""

from ml_collections import ConfigDict

from ovwsod_jax.codet.settings import defaults, variants

VARIANTS = variants(box_only={"train.steps": 90_000}) | {
    "guidance": {"discovery.guidance": "l1"},
    "group2": {"discovery.group_size": 2},
}
del VARIANTS["no_guidance"], VARIANTS["group8"]  # They are the recipe.


def get_config() -> ConfigDict:
    config = defaults()
    config.data.train = "datasets/lvis/lvis_v1_train_norare.json"
    config.data.captions = "datasets/cc3m/captions.csv"
    config.data.eval = "datasets/lvis/lvis_v1_val.json"
    config.model.update(backbone="resnet50_fpn", frozen=(), mask_channels=256)
    config.model.box_head.width = 1024
    config.discovery.update(guidance="none", group_size=8, regions=128, rate_factor=1.0)
    config.loss.update(captions=0.2, federated=50)
    config.train.update(batch_size=32, block_size=8, caption_block_size=32, repeat_threshold=0.001)
    config.train.update(jitter=(0.1, 2.0), caption_jitter=(0.5, 1.5), box_stage_side=640)
    config.train.update(box_stage_warmup=10.0, candidates=4000, object_slots=300)
    config.optimizer.update(name="adamw", rate=2e-4, schedule="cosine")
    config.eval.update(candidates=1000, proposals=256, objectness=0.5, score_threshold=0.02)
    config.eval.update(detections=300, cover_images=0)
    config.check.update(classes=1203, concepts=4706)
    return config
