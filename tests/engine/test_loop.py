"""The loop with a toy method: it needs nothing of DANCE."""

import json
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ovwsod_jax import settings
from ovwsod_jax.engine import checkpoints, loop
from ovwsod_jax.engine.method import Stage, Term
from ovwsod_jax.errors import UserError
from tests.support import assert_trees_close, final_params, logged, mesh_of


class Toy:
    def __init__(self, fault=None, at=None):
        self.fault, self.at = fault, at

    def init(self, key):
        return {"fixed": {"scale": jnp.full(3, 2.0)}, "line": {"kernel": jnp.ones(3), "bias": 0.5}}

    def stages(self):
        return [Stage(10, 12)]

    def batches(self):
        def batch(step, host, hosts):
            fault = self.fault if step + 1 == self.at else None
            if fault == "slow":
                time.sleep(1)
            if fault == "crash":
                raise UserError("no more input")
            rng = np.random.default_rng(step)
            x, count = rng.normal(size=(12, 3)), rng.integers(2, size=12)
            return x, count, np.full(12, {"loss": -1.0, "gradient": 0.0}.get(fault, 1.0))

        return batch

    def loss(self, params, batch, key):
        x, count, poison = batch
        y = (x * params["fixed"]["scale"]) @ params["line"]["kernel"] + params["line"]["bias"]
        count, noise = count.astype(float), jax.random.normal(key)
        terms = {
            "loss_fit": Term((y - noise) ** 2 * count, count, 2),
            "loss_root": Term(jnp.sqrt(poison * (1 + y**2)), jnp.ones(len(y)), 12),
        }
        return terms, {"counted": count}


def train(workdir, method, devices=1, profiled=range(0)):
    config = settings.defaults()
    config.model.frozen = ("fixed",)
    config.train.update(steps=10, batch_size=12, log_every=3, checkpoint_every=4)
    loop.train(method, config, mesh_of(devices), workdir, profiled)
    return workdir


def test_blocks_that_straddle_devices_give_the_same_update(tmp_path):
    one, four = train(tmp_path / "1", Toy()), train(tmp_path / "4", Toy(), devices=4)
    assert_trees_close(final_params(four), final_params(one), 1e-6)
    assert_trees_close(logged(four), logged(one), 1e-4)
    assert [line["step"] for line in logged(one)] == [3, 4, 6, 8, 9, 10]
    assert final_params(one)["fixed"]["scale"].tolist() == [2, 2, 2]
    assert final_params(one)["line"]["bias"] != 0.5
    assert "fixed" not in (one / "checkpoints/10/params/_METADATA").read_text()
    assert list(one.glob("events.out.tfevents.*"))


def test_a_long_stage_compiles_every_shape_before_its_second_step(tmp_path, monkeypatch):
    class Growing(Toy):
        def batches(self):
            def batch(step, host, hosts):
                return np.ones((12, 1 + (step > 5)), np.float32)

            batch.shapes = lambda like: [like.update(shape=(12, n)) for n in (1, 2)]
            return batch

        def loss(self, params, batch, key):
            return super().loss(params, (batch.mean(1, keepdims=True), *[batch[:, 0]] * 2), key)

    events, take = [], loop._Window.next
    monkeypatch.setattr(loop, "_LONG_STAGE", 9)
    monkeypatch.setattr(loop._Window, "next", lambda *both: events.append("step") or take(*both))

    def note(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration") and "update" in fun_name:
            events.append("compile")

    jax.monitoring.register_event_duration_secs_listener(note)
    train(tmp_path, Growing())
    jax.monitoring.unregister_event_duration_listener(note)
    assert events == ["step", "compile", "compile"] + ["step"] * 9


def test_the_profile_and_the_wait_for_input(tmp_path):
    train(tmp_path, Toy("slow", 10), profiled=range(2, 4))
    assert len(list(tmp_path.glob("plugins/profile/*/*.xplane.pb"))) == 1
    lines = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    waits = [line["input_wait"] for line in lines]
    assert waits[0] < 0.5 < waits[-1] <= 1


@pytest.mark.parametrize(("devices", "tolerance"), [(1, 0), (3, 1e-4)])
def test_resuming(tmp_path, devices, tolerance):
    whole = train(tmp_path / "whole", Toy())
    with pytest.raises(UserError, match="no more input"):
        train(tmp_path / "broken", Toy("crash", 8))
    (tmp_path / "broken/checkpoints/8.orbax-checkpoint-tmp").mkdir()
    with (tmp_path / "broken/metrics.jsonl").open("a") as file:
        file.write('{"step": 8, "lo')
    resumed = train(tmp_path / "broken", Toy(), devices)
    assert_trees_close(final_params(resumed), final_params(whole), tolerance)
    assert_trees_close(logged(resumed), logged(whole), tolerance)


@pytest.mark.parametrize(
    ("fault", "at", "term"), [("loss", 5, "loss_root"), ("gradient", 8, "grad_norm")]
)
def test_a_non_finite_step_stops_the_run(tmp_path, fault, at, term):
    with pytest.raises(UserError, match=f"step {at}: not finite: {term}; the checkpoint of step 4"):
        train(tmp_path, Toy(fault, at))
    assert checkpoints.latest_step(tmp_path) == 4
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(final_params(tmp_path)))
