"""Real processes on loopback: the layout of a run changes nothing that it learns or scores."""

import functools
import shutil

import pytest

from tests.support import (
    assert_trees_close,
    command,
    final_params,
    finish,
    flags,
    logged,
    run_main,
    scores,
    start_pod,
)

pytestmark = pytest.mark.integration
FSDP, ACCUMULATE = {"train.fsdp": True}, {"train.accumulation": 2}
SWITCHES = {"plain": {}, "fsdp": FSDP, "accumulation": ACCUMULATE, "both": FSDP | ACCUMULATE}
LAYOUTS = [
    pytest.param(*shape, name, marks=[pytest.mark.acceptance] * ((shape, name) != ((2, 2), "both")))
    for shape in ((1, 1), (1, 4), (2, 2))
    for name in SWITCHES
    if (shape, name) != ((1, 1), "plain")
]


@pytest.fixture(scope="module")
def alone(recipes, tmp_path_factory):
    """A method's run on one device."""

    @functools.cache
    def train(method):
        (config, overrides), workdir = recipes[method], tmp_path_factory.mktemp(method)
        run_main(*command(workdir, overrides, config))
        return workdir

    return train


def assert_same_run(workdir, expected):
    assert_trees_close(logged(workdir), logged(expected), 1e-4)
    assert_trees_close(final_params(workdir), final_params(expected), 1e-4)
    assert_trees_close(scores(workdir), scores(expected), 0.1)


@pytest.mark.parametrize("method", ["dance", pytest.param("codet", marks=pytest.mark.acceptance)])
@pytest.mark.parametrize(("processes", "devices", "switches"), LAYOUTS)
def test_the_same_run(recipes, alone, method, processes, devices, switches, tmp_path):
    (config, overrides), run = recipes[method], tmp_path / "run"
    overrides = overrides | SWITCHES[switches]
    if processes == 1:
        run_main(*command(run, overrides, config), devices=devices)
        assert_same_run(run, alone(method))
        return
    # From an empty cache, so that the processes also share the preparation.
    own = overrides | {"data.cache": tmp_path / "cache"}
    first, second = finish(start_pod(*command(run, own, config)))
    assert "4 x cpu (cpu), in 2 processes" in first and "step 10/10" in first
    assert "step " not in second and "not shared" not in first
    assert len(list(run.glob("events.*"))) == 1
    assert_same_run(run, alone(method))

    if switches == "both":
        (run / "eval.json").unlink()
        shutil.rmtree(run / "checkpoints/10")
        assert "resuming after step 8" in run_main(*command(run, recipes[method][1], config))
        assert_same_run(run, alone(method))


def test_three_processes_with_caches_of_their_own_evaluate_two_images(alone, tmp_path):
    runs = [shutil.copytree(alone("dance"), tmp_path / name) for name in ("one", "three")]
    few = flags({"data.eval": "scenes://test/2"})
    run_main("eval", f"--workdir={runs[0]}", *few)

    def cache(process):
        return flags({"data.cache": tmp_path / f"cache{process}"})

    pod = start_pod("eval", f"--workdir={runs[1]}", *few, processes=3, devices=1, own=cache)
    assert "data.cache is not shared" in finish(pod)[0]
    assert_trees_close(scores(runs[1]), scores(runs[0]), 0.1)
    counts = [
        {file.name: len(file.read_text().splitlines()) for file in run.glob("results/*/Main/*")}
        for run in runs
    ]
    assert counts[0] == counts[1] and sum(counts[0].values())


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--workdir={}/{}", "not every host sees"),
        pytest.param("--config.seed={1}", "differ in their config", marks=pytest.mark.acceptance),
    ],
)
def test_hosts_that_disagree_all_stop_with_the_cause(recipes, flag, message, tmp_path):
    arguments = command(tmp_path, recipes["dance"][1])
    pod = start_pod(*arguments, devices=1, own=lambda i: [flag.format(tmp_path, i)])
    assert all(message in text and "Traceback" not in text for text in finish(pod, 1, 120))
