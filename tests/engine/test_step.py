import jax
import numpy as np
import optax
import pytest
from jax import lax

from ovwsod_jax.engine import costs
from ovwsod_jax.engine.mesh import place, shard
from ovwsod_jax.engine.method import Term
from ovwsod_jax.engine.step import State, make_step, over_images, sharded_loss
from tests.support import assert_trees_close, mesh_of


def test_a_gradient_is_summed_once_and_in_no_loop():
    def loss(weight, rows, _):
        totals = lax.map(lambda row: (row @ weight) ** 2, rows) + rows @ weight
        return {"loss": Term(totals, totals * 0 + 1, 2)}, {}

    total = sharded_loss(loss, mesh_of(2))
    gradient = jax.jit(jax.grad(lambda *inputs: total(*inputs, None)[0]))
    weight, rows = np.ones(3, "f4"), np.arange(12, dtype="f4").reshape(4, 3)
    lines = gradient.lower(weight, rows).compile().as_text().partition("\nENTRY")
    assert " all-reduce(" not in lines[0] and " all-reduce(" in lines[2]
    np.testing.assert_allclose(gradient(weight, rows), (2 * rows @ weight + 1) @ rows / 4)


@pytest.mark.parametrize(("devices", "fsdp", "passes"), [(4, True, 1), (1, False, 5), (2, True, 3)])
def test_fsdp_and_accumulation_change_no_update(devices, fsdp, passes):
    rng = np.random.default_rng(0)
    start = {"kernel": rng.normal(size=(30, 64)).astype("f4"), "bias": np.ones(64, "f4")}
    rows, optimizer = rng.normal(size=(12, 30)).astype("f4"), optax.sgd(0.1, 0.9)

    def run(mesh, fsdp, passes):
        def loss(params, rows, _):
            y = over_images(
                lambda x: jax.nn.tanh(x @ params["kernel"] + params["bias"]), rows, passes
            )
            return {"loss": Term((y**2).sum(axis=1), 1 + y[:, 0] ** 2, 4)}, {}

        update = make_step(loss, optimizer, mesh, 0, fsdp)
        inputs = place(State(start, optimizer.init(start)), mesh, fsdp), {}, shard(rows, mesh), 1
        return costs.exchanged(update.lower(*inputs), mesh.size), update(*inputs)[0]

    sent, state = run(mesh_of(devices), fsdp, passes)
    assert_trees_close(state, run(mesh_of(1), False, 1)[1], 1e-5)
    for tree in (state.params, state.optimizer[0].trace):
        assert tree["kernel"].addressable_shards[0].data.shape == (30, 64 // devices)
        assert tree["bias"].is_fully_replicated
    # Twice round the ring: the parameters, and the sum and the weight of three blocks.
    assert sent == 2 * 4 * (31 * 64 + 6) * (devices - 1) // devices


def test_accumulation_holds_one_part_at_a_time():
    def held(passes):
        def loss(kernel, x):
            return over_images(lambda x: jax.nn.tanh(x @ kernel).sum(), x, passes).sum()

        shapes = np.zeros((8, 512), "f4"), np.zeros((16, 1000, 8), "f4")
        return jax.jit(jax.grad(loss)).lower(*shapes).compile().memory_analysis().temp_size_in_bytes

    assert held(8) < held(1) / 3
