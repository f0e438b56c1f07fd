import json
from pathlib import Path

import pytest

from ovwsod_jax import settings
from ovwsod_jax.configs.codet_ovcoco import VARIANTS
from ovwsod_jax.engine import method
from ovwsod_jax.errors import UserError

ROOT = Path(__file__).parent.parent
SHIPPED = [file.stem for file in (ROOT / "configs").glob("[!_]*.py")]


@pytest.mark.parametrize(
    "name",
    [*SHIPPED, "dance_voc07.py:regress", "dance_voc12:wsbdn", "dance_voc07:first_revision"]
    + [f"codet_{name}:{variant}" for name in ("small", "ovcoco") for variant in VARIANTS],
)
def test_shipped_configs_are_valid_and_survive_json(name):
    config = settings.load(name, {})
    method.create(config, ["a"])
    assert settings.restore(json.loads(json.dumps(config.to_dict())), {}) == config


def test_overrides_take_the_type_of_their_field():
    overrides = {"train.steps": "1e3", "optimizer.rate": "1", "eval.tta": "False", "data.eval": ""}
    overrides |= {"train.short_sides": "(320,)", "model.frozen": "backbone/vgg1, backbone/vgg2"}
    config = settings.load("dance_voc07", overrides | {"data.train": "007"})
    assert (config.train.steps, config.optimizer.rate, config.eval.tta) == (1000, 1.0, False)
    assert config.train.short_sides == (320,)
    assert config.model.frozen == ("backbone/vgg1", "backbone/vgg2")
    assert (config.data.train, config.data.eval) == (str(Path("007").absolute()), "")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("train.stpes", "5", r"no field train\.stpes; did you mean train\.steps\?"),
        ("train.steps", "2.5", "must be a whole number"),
        ("train.steps", "0", "must be at least 1"),
        ("eval.tta", "maybe", "must be true or false"),
        ("model.backbone", "alexnet", "must be one of vgg16, resnet_ws, dinov2"),
        ("train.short_sides", "224,336", "needs one scale"),
        ("method", "other", "no method named 'other'"),
    ],
)
def test_mistakes_are_named(name, value, message):
    with pytest.raises(UserError, match=message):
        method.create(settings.load("dance_small", {name: value}), ["a"])


def test_a_stored_config_gains_newer_fields():
    stored = settings.load("dance_small", {}).to_dict()
    del stored["eval"]["pictures"]
    assert settings.restore(stored, {}).eval.pictures == 16


@pytest.mark.parametrize("config", ["dance_small", "codet_small"])
def test_every_field_is_documented(config):
    text = (ROOT / "docs/configuration.md").read_text()
    fields = dict(settings.flatten(settings.load(config, {}).to_dict()))
    assert [name for name in fields if f"`{name}`" not in text] == []
