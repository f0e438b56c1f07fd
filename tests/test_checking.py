import math
import re
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from flax.traverse_util import flatten_dict
from jax import lax

from ovwsod_jax import checking, cli, settings
from ovwsod_jax.engine import costs
from ovwsod_jax.engine import method as methods
from ovwsod_jax.engine.start import shapes_of
from ovwsod_jax.ops.roi_align import roi_align
from ovwsod_jax.ops.roi_pool import roi_pool
from tests.support import flags

CONFIGS = sorted((Path(settings.__file__).parent / "configs").glob("[!_]*.py"))
EVERY = [
    f"{path.stem}:{variant}".rstrip(":")
    for path in CONFIGS
    for variant in ("", *runpy.run_path(str(path)).get("VARIANTS", ()))
]
QUICK = ("dance_voc07:slv", "codet_ovlvis_eva02l")


@pytest.fixture(autouse=True)
def nothing_here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)


@pytest.mark.parametrize(
    "config", [pytest.param(c, marks=[pytest.mark.acceptance] * (c not in QUICK)) for c in EVERY]
)
def test_the_full_step_lowers(config, tmp_path, capsys):
    devices = 16 if "eva" in config else 8 if "codet_ov" in config else 4
    assert (
        cli.main(
            [
                "check",
                f"--config={config}",
                f"--devices={devices}",
                f"--config.data.cache={tmp_path}",
            ]
        )
        == 0
    )
    printed = capsys.readouterr().out
    assert (
        printed.count("stage ")
        == printed.count(f"lowered for tpu and cuda on {devices} devices")
        > 0
    )
    assert all(float(n.replace(",", "")) > 0 for n in re.findall(r"([\d,.]+) GFLOPs", printed))


@pytest.mark.parametrize("name", ["dance_small:slv", "codet_quickstart"])
def test_a_sketch_has_the_shapes_of_the_run(name, tiny, tiny_codet):
    config = settings.load(name, tiny if "dance" in name else tiny_codet)
    training = methods.read(config)
    method = methods.create(config, training.classes)
    for split, dataset in training.splits.items():
        method.prepare(dataset, split)
    params, batches = method.sketch()

    def kinds(tree):
        return jax.tree.map(lambda x: (x.shape[0], x.ndim, x.dtype), shapes_of(tree))

    assert kinds(batches[-1]) == kinds(method.batches()(9))
    assert flatten_dict(params).keys() == flatten_dict(method.init(jax.random.key(0))).keys()


@pytest.mark.parametrize("pool", [roi_pool, roi_align])
def test_pooling_moves_whole_rows_on_a_tpu(pool):
    def total(features, boxes):
        return jnp.sum(pool(features, boxes, stride=8) ** 2)

    traced = jax.jit(jax.grad(total)).trace(jnp.ones((20, 30, 24)), jnp.ones((50, 4)))
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    moves = re.findall(
        r'"stablehlo\.(?:gather|scatter)".*? : \(tensor<\S+>, tensor<(\S+)xi32>', text, re.S
    )
    assert bool(moves) == (pool is roi_pool)
    assert all(math.prod(map(int, shape.split("x"))) <= 50 * 7 * 7 for shape in moves)


def test_fsdp_lowers_and_shares_out_the_state(tiny):
    def state(fsdp):
        config = settings.load("dance_quickstart", tiny | {"train.fsdp": fsdp})
        return next(checking.estimates(config, 2, ["tpu"])).state

    assert state("true") < state("false")


def test_mistakes(capsys):
    assert cli.main(["check", "--config=codet_ovlvis_r50", "--devices=7"]) == 1
    assert re.search("can: 1, 2, 4, 8, 16, 32. .*--scale=7.* 35", capsys.readouterr().err)
    assert cli.main(["--config=dance_small", "--workdir=run", "--coordinator=127.0.0.1:1"]) == 1
    assert "go together" in capsys.readouterr().err
    assert cli.main(["check", "--config=dance_voc07", *flags({"model.teacher": "pcl"})]) == 1
    assert "needs model.base=wsddn" in capsys.readouterr().err


def test_a_run_that_will_not_fit_gets_a_warning(tiny, monkeypatch):
    warnings = []
    monkeypatch.setattr(
        "ovwsod_jax.checking._log.warning", lambda *parts: warnings.append(parts[-1])
    )
    line = ["check", "--config=dance_quickstart", "--devices=2", "--platform=tpu", *flags(tiny)]
    assert cli.main(line) == 0 and not warnings
    assert cli.main([*line, "--memory=0.0001"]) == 0
    assert warnings == ["; try --config.train.accumulation=2; try --config.train.fsdp=true"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("codet_ovcoco", (32, 45_000, 0.08, 1.25 * 24 / 120)),
        ("codet_ovlvis_r50", (128, 45_000, 4e-4, 0.25)),
    ],
)
def test_the_rule_for_larger_batches(name, expected):
    settings.scale(config := settings.load(name, {}), 4)
    scaled = config.train.batch_size, config.train.steps, config.optimizer.rate, config.loss.far
    assert scaled == pytest.approx(expected)


def test_costs():
    def run(x, kernels):
        y = lax.scan(lambda x, kernel: (jnp.tanh(x @ kernel), None), x, kernels)[0]
        return jnp.sum((y + 1) @ y.T)

    flops, held = costs.estimate(jax.make_jaxpr(run)(jnp.ones((100, 8)), jnp.ones((3, 8, 8))))
    assert (flops, held) == (2 * 100 * 8 * (3 * 8 + 100), 4 * 100 * (8 + 100))
