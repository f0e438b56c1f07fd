"""The comparison heads and ResNet-WS as a user runs them, at a tiny size."""

import pytest

from ovwsod_jax.cli import main
from tests.support import flags, logged, scores

FULL = pytest.mark.acceptance
WS = {"model.backbone": "resnet_ws", "model.depth": 18, "model.weights": "", "model.frozen": ""}
WS |= {"model.cache_features": False, "train.steps": 2}


@pytest.mark.parametrize(
    ("variant", "more", "terms"),
    [
        ("slv", {"votes.ramp": 3}, "img_cls cls_r1 cls_r2 box_reg_r2"),
        pytest.param("mist", {}, "img_cls cls_r1 cls_r2 box_reg_r1 box_reg_r2", marks=FULL),
        pytest.param("pcl", WS, "img_cls cls_r1 cls_r2", marks=FULL),
    ],
)
def test_a_variant_trains_without_heatmaps(tiny, tmp_path, variant, more, terms):
    own = tiny | {"heatmaps.weights": tmp_path / "none"} | more
    assert main([f"--config=dance_small:{variant}", f"--workdir={tmp_path}", *flags(own)]) == 0
    last = logged(tmp_path)[-1]
    assert {name[5:] for name in last if name.startswith("loss_")} == set(terms.split())
    assert all(last[f"loss_{name}"] > 0 for name in terms.split() if "cls" in name)
    assert "mAP" in scores(tmp_path)
