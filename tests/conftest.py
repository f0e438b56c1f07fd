import os
from pathlib import Path

import jax
import numpy as np
import pytest

from tests import support

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", "highest")


def pytest_configure(config):
    if "not acceptance" in config.option.markexpr:
        # Tiny cases spend their time compiling. Subprocesses follow, so that they round alike.
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
        jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(scope="session")
def reference():
    """Loads one of the files of values from the authors' code."""
    root = Path(os.environ.get("OVWSOD_REFERENCE_DIR") or Path(__file__).parent / "reference")
    return lambda name: dict(np.load(root / f"{name}.npz", allow_pickle=False))


@pytest.fixture(scope="session")
def real_data():
    root = os.environ.get("OVWSOD_DATA_DIR")
    if not root or not Path(root).is_dir():
        pytest.skip("OVWSOD_DATA_DIR names no folder of real photographs")
    return Path(root).absolute()


@pytest.fixture(scope="session")
def voc_lists(real_data):
    return real_data / "voc/VOCdevkit/VOC2007/ImageSets/Main"


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    jax.config.update("jax_compilation_cache_dir", str(folder / "compiled"))
    return folder


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, cache):
    """Overrides that shrink `dance_quickstart` to seconds, with no download."""
    weights = support.write_tiny_dinov2(tmp_path_factory.mktemp("dinov2"))
    return {
        "precision": "float32",
        "data.cache": str(cache),
        "data.train": "scenes://train/14",
        "data.eval": "scenes://test/5",
        "data.long_side": "112",
        "model.weights": str(weights),
        "model.box_head.channels": "8",
        "model.box_head.width": "16",
        "model.stages": "2",
        "heatmaps.weights": str(weights),
        "heatmaps.short_side": "84",
        "heatmaps.long_side": "112",
        "heatmaps.recipe.steps": "10",
        "proposals.search.long_side": "64",
        "proposals.search.scale": "30",
        "train.short_sides": "84",
        "train.steps": "10",
        "train.batch_size": "4",
        "train.sample_proposals": "32",
        "train.log_every": "1",
        "train.checkpoint_every": "4",
        "eval.short_side": "84",
        "eval.report_images": "0",
    }


@pytest.fixture(scope="session")
def tiny_clip(tmp_path_factory):
    return support.write_tiny_clip(tmp_path_factory.mktemp("clip"))


@pytest.fixture(scope="session")
def tiny_codet(tiny, tiny_clip):
    """Overrides that shrink `codet_quickstart` to seconds, with no download."""
    shared = "precision data.cache model.weights train.steps train.log_every train.checkpoint_every"
    sides = "data.long_side data.caption_long_side train.short_side train.caption_short_side"
    return (
        {name: tiny[name] for name in shared.split()}
        | dict.fromkeys(sides.split(), "84")
        | {
            "data.train": "scenes://boxes/10",
            "data.captions": "scenes://captions/14",
            "data.eval": "scenes://coco_test/5",
            "text.weights": str(tiny_clip),
            "model.rpn.sizes": "24,40",
            "model.box_head.channels": "8",
            "model.box_head.width": "16",
            "model.box_head.bins": "2",
            "discovery.regions": "8",
            "train.box_share": "0.5",
            "train.caption_ratio": "2",
            "train.caption_block_size": "4",
            "train.anchors": "32",
            "train.proposals": "32",
            "train.regions": "16",
            "eval.short_side": "84",
            "eval.report_images": "0",
            "eval.proposals": "32",
            "eval.score_threshold": "0",
        }
    )
