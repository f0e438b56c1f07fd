"""Ten times the images: time grows in step, and memory hardly."""

import os
import subprocess
import sys
import time

import pytest

from ovwsod_jax.data.sources import read_dataset
from tests.support import MAIN, flags

pytestmark = pytest.mark.acceptance


def measure(*arguments):
    """Seconds, and the peak memory in MB."""
    start, process = time.monotonic(), subprocess.Popen([sys.executable, MAIN, *arguments])
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.monotonic() - start, usage.ru_maxrss / 1024


def test_ten_times_the_images(tmp_path):
    figures = []
    for count in (80, 800):
        table = read_dataset(f"scenes://train/{count}", tmp_path).source
        own = {"data.train": table, "data.eval": "", "data.cache": tmp_path / f"cache{count}"}
        line = ["--config=dance_quickstart", *flags(own | {"train.steps": 100})]
        seconds, preparing = measure("prepare", *line)
        _, training = measure("train", *line, f"--workdir={tmp_path / str(count)}")
        print(
            f"{count} images: prepare {seconds:.0f} s, {preparing:.0f} MB; train {training:.0f} MB"
        )
        figures.append((seconds, preparing, training))
    growth = [large / small for small, large in zip(*figures, strict=True)]
    assert growth[0] <= 11 and max(growth[1:]) < 1.3
