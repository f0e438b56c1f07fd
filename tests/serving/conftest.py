import functools

import jax
import numpy as np
import pytest

from ovwsod_jax import settings, trained, workdir
from ovwsod_jax.codet import start
from ovwsod_jax.data import painting
from ovwsod_jax.data.embeddings import unit_rows
from ovwsod_jax.data.images import resize
from ovwsod_jax.engine import method as methods
from tests.support import under, write_pth

CLASSES = ("cat", "dog", "teddy bear")
WEIGHTS = {
    "ovcoco": "tiny_ovcoco",
    "r50": "tiny_ovlvis",
    "swinb": "tiny_swin",
    "eva02l": "tiny_eva",
}


@pytest.fixture(scope="session")
def bundle(tiny, tiny_codet, reference, tmp_path_factory):
    """A config's tiny model, with random weights, as a bundle."""

    def overrides(name, folder):
        if name == "dance_small":
            return tiny
        if name == "codet_small":
            return tiny_codet
        own = {"data.long_side": 128, "eval.short_side": 80, "model.box_head.width": 16}
        if "dance" in name:
            searched = {field: value for field, value in tiny.items() if "proposals." in field}
            return (
                own | searched | {"model.weights": "", "model.box_head.bins": 2, "eval.tta": False}
            )
        state = under(reference(f"codet/{WEIGHTS[name.rpartition('_')[2]]}"), "state/")
        own |= {"model.weights": write_pth(folder / "weights.pth", state), "eval.proposals": 50}
        own |= {"eval.detections": 20, "eval.score_threshold": 0}
        if "lvis" in name:
            own |= {"model.pyramid_channels": 64, "model.mask_channels": 4}
            own |= {"model.eva.head_width": 16, "model.eva.window": 3}
        if "eva" in name:
            own |= {"model.square": 128, "train.short_side": 128, "train.caption_short_side": 64}
        return own

    @functools.cache
    def make(name):
        folder, key = tmp_path_factory.mktemp("model"), jax.random.key(0)
        config = settings.load(name, {k: str(v) for k, v in overrides(name, folder).items()})
        if config.method == "dance":
            params = methods.create(config, CLASSES).init(key)
        else:
            table = unit_rows(np.random.default_rng(0).normal(size=(len(CLASSES), 32)))
            params = start.parameters(config, {"classes": table}, key)
        run = workdir.Run(config, CLASSES, "", CLASSES if config.method == "codet" else None)
        trained.write_bundle(trained.Trained(run, params), folder / "bundle")
        return folder / "bundle"

    return make


@pytest.fixture(scope="session")
def pictures():
    """Landscape, portrait, tiny, a strip, and one with no object."""
    rng = np.random.default_rng(5)
    sizes = (240, 333), (301, 200), (9, 13), (50, 400)
    scenes = [resize(np.asarray(painting.scene(rng, painting.KINDS)[0]), size) for size in sizes]
    return [*scenes, resize(rng.integers(90, 160, (6, 8, 3), np.uint8), (150, 200))]
