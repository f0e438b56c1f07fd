"""A paper's model at its full size, on so little input that a step itself takes no time."""

import time

import pytest

from tests.support import flags, start_main

pytestmark = pytest.mark.acceptance
RECIPES = {
    "dance_voc07:oicr": {
        "data.train": "scenes://train/8",
        "train.short_sides": "(96,)",
        "proposals.limit": 32,
    },
    "codet_ovcoco": {
        "data.train": "scenes://boxes/16",
        "data.captions": "scenes://captions/64",
        "concepts.names": "('ball', 'flower', 'star', 'tile', 'wedge')",
        "concepts.min_mentions": 2,
        "text.weights": "google/owlvit-base-patch32",
        "train.box_share": 0,
        "train.short_side": 64,
        "train.caption_short_side": 64,
        "train.regions": 8,
        "discovery.regions": 2,
    },
}


def to_first_step(*line):
    """In seconds. The run is then preempted."""
    start, process, log = time.monotonic(), start_main(*line), []
    while not (text := process.stderr.readline()).startswith("step "):
        log.append(text)
        assert text, "".join(log)
    seconds = time.monotonic() - start
    process.terminate()
    process.communicate()
    return seconds, "".join(log)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_warm_restart_steps_within_half_a_minute(recipe, tmp_path):
    own = {"model.weights": "", "data.eval": "", "data.cache": tmp_path / "cache"}
    own |= {"train.batch_size": 2, "train.steps": 100, "train.log_every": 1} | RECIPES[recipe]
    line = f"--config={recipe}", *flags(own), f"--workdir={tmp_path / 'run'}"
    (cold, _), (warm, log) = to_first_step(*line), to_first_step(*line)
    print(f"{recipe}: the first step ends after {cold:.0f} s, and on a restart after {warm:.0f} s")
    assert "resuming after step" in log and warm < 30
