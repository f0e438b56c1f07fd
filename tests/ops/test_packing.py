import jax
import numpy as np

from ovwsod_jax.engine import costs
from ovwsod_jax.ops.packing import packed_product
from tests.support import assert_trees_close


def test_valid_rows_and_their_gradients_are_the_plain_products():
    rng = np.random.default_rng(0)
    x, kernel = rng.normal(size=(37, 5)).astype("f4"), rng.normal(size=(5, 3)).astype("f4")

    def with_gradients(product):
        def total(x, kernel, valid):
            return (product(x, kernel, valid) ** 2).sum(where=valid[:, None])

        return jax.jit(jax.value_and_grad(total, (0, 1)))

    packed, plain = map(with_gradients, (packed_product, lambda x, kernel, _: x @ kernel))
    for count in (0, 1, 3, 4, 36, 37):
        valid = rng.permutation(37) < count
        assert_trees_close(packed(x, kernel, valid), plain(x, kernel, valid), 1e-4)
    assert np.any(jax.jit(packed_product)(x, kernel, np.arange(37) > 32), axis=1).sum() == 6


def test_fixed_rows_cost_no_gradient():
    x, valid = np.ones((32, 5), "f4"), np.arange(32) < 9
    gradient = jax.jit(jax.grad(lambda kernel: packed_product(x, kernel, valid)[:9].sum()))
    np.testing.assert_array_equal(gradient(np.ones((5, 3))), np.full((5, 3), 9))
    assert costs.estimate(gradient.trace(np.ones((5, 3))).jaxpr).flops == 2 * (2 * 32 * 5 * 3)
