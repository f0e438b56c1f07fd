import jax
import numpy as np
from jax import lax

from ovwsod_jax.engine.method import Term
from ovwsod_jax.engine.step import sharded_loss
from tests.support import mesh_of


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
