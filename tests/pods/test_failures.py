"""Signals, dead peers and full disks."""

import functools
import random
import re
import resource
import signal
import time

import pytest

from ovwsod_jax.cli import main
from ovwsod_jax.engine.checkpoints import latest_step
from tests.support import (
    assert_trees_close,
    command,
    final_params,
    finish,
    logged,
    run_main,
    start_main,
    start_pod,
    wait_for,
)

pytestmark = pytest.mark.integration
FULL = pytest.mark.acceptance
METHODS = ["dance", pytest.param("codet", marks=FULL)]
STEPS = 120


@pytest.fixture(scope="module")
def arguments(recipes):
    def of(method, workdir):
        config, overrides = recipes[method]
        return command(workdir, overrides | {"train.steps": STEPS, "data.eval": ""}, config)

    return of


@pytest.fixture(scope="module")
def unbroken(arguments, tmp_path_factory):
    @functools.cache
    def train(method, pod=False):
        own = arguments(method, workdir := tmp_path_factory.mktemp(method))
        finish(start_pod(*own, devices=1) if pod else [start_main(*own)])
        return workdir

    return train


def assert_identical(workdir, expected):
    assert logged(workdir) == logged(expected)
    assert_trees_close(final_params(workdir), final_params(expected), 0)


@pytest.mark.parametrize(
    ("method", "kills"),
    [("dance", 2), *(pytest.param(method, 10, marks=FULL) for method in ("dance", "codet"))],
)
def test_sigkill_at_random_moments(arguments, unbroken, method, kills, tmp_path):
    rng, in_saves = random.Random(0), 0

    def size():
        return (tmp_path / "metrics.jsonl").exists() and (
            tmp_path / "metrics.jsonl"
        ).stat().st_mtime

    def saving():
        return any(tmp_path.glob("checkpoints/*tmp*"))

    for kill in range(kills):
        before, saved = size(), latest_step(tmp_path)
        process = start_main(*arguments(method, tmp_path))
        wait_for(lambda before=before: size() != before, [process])
        if kill % 2:
            wait_for(lambda saved=saved: latest_step(tmp_path) != saved and saving(), [process])
        else:
            wait_for(saving if kill % 4 else lambda: True, [process])
            time.sleep(rng.uniform(0, 0.4))
        process.kill()
        finish([process], -9)
        in_saves += saving()
    assert in_saves and latest_step(tmp_path) < STEPS
    assert "resuming after step" in run_main(*arguments(method, tmp_path))
    assert_identical(tmp_path, unbroken(method))


@pytest.mark.parametrize("method", METHODS)
def test_sigterm_saves_and_a_live_run_keeps_others_out(
    arguments, unbroken, method, tmp_path, capsys
):
    own = [*arguments(method, tmp_path), "--config.train.checkpoint_every=1000"]
    process = start_main(*own)
    wait_for((tmp_path / "metrics.jsonl").exists, [process])
    process.send_signal(signal.SIGSTOP)
    stored = (tmp_path / "config.json").read_text()
    status = main([*own, "--config.seed=1"])
    process.terminate()
    process.send_signal(signal.SIGCONT)
    (output,) = finish([process])
    assert status == 1 and "another run is using" in capsys.readouterr().err
    assert (tmp_path / "config.json").read_text() == stored
    assert f"stopped by SIGTERM after step {latest_step(tmp_path)};" in output
    assert 0 < latest_step(tmp_path) < STEPS
    run_main(*own)
    assert_identical(tmp_path, unbroken(method))


@pytest.mark.parametrize(
    ("method", "victim"),
    [("dance", 1), pytest.param("dance", 0, marks=FULL), pytest.param("codet", 1, marks=FULL)],
)
def test_a_pod_that_is_preempted_and_then_loses_a_process(
    arguments, unbroken, method, victim, tmp_path
):
    own = arguments(method, tmp_path)
    pod = start_pod(*own, devices=1)
    wait_for(lambda: latest_step(tmp_path), pod)
    pod[victim].terminate()
    stopped = int(re.search(r"SIGTERM after step (\d+)", finish(pod)[0])[1])
    assert stopped == latest_step(tmp_path) == logged(tmp_path)[-1]["step"] < STEPS

    pod = start_pod(*own, devices=1)
    wait_for(lambda: latest_step(tmp_path) > stopped, pod)
    pod[victim].kill()
    finish(pod, None, seconds=120)
    assert pod[1 - victim].returncode and latest_step(tmp_path) < STEPS

    finish(start_pod(*own, devices=1))
    assert_identical(tmp_path, unbroken(method, pod=True))


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("room", "message"), [(12_000, "cannot save in"), (0, "error: ")])
def test_a_full_disk_leaves_the_last_checkpoint(
    arguments, unbroken, method, room, message, tmp_path
):
    """With room for the logs but not for the tensors, and with none."""
    own = [*arguments(method, tmp_path), "--config.train.log_every=4"]
    process = start_main(*own)
    wait_for(lambda: latest_step(tmp_path), [process])
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (room, room))
    (output,) = finish([process], 1, 120)
    assert message in output.splitlines()[-1] and "Traceback" not in output
    assert f"resuming after step {latest_step(tmp_path)}" in run_main(*own)
    assert_trees_close(final_params(tmp_path), final_params(unbroken(method)), 0)
