import functools

import flax.linen as nn
import jax
import numpy as np
import pytest

from ovwsod_jax.ops.convolutions import convolve, region_conv
from tests.support import assert_relative


@pytest.mark.parametrize(("side", "stride"), [(7, 1), (2, 1), (14, 2)])
def test_against_the_sum_over_taps(side, stride):
    rng = np.random.default_rng(0)
    x, kernel = rng.random((side, side, 3, 64)), rng.normal(size=(3, 3, 64, 5))
    padded = np.pad(x, ((1, 1), (1, 1), (0, 0), (0, 0)))
    taps = [padded[i : i + side, j : j + side] @ kernel[i, j] for i, j in np.ndindex(3, 3)]
    actual = region_conv(x.astype(np.float32), kernel.astype(np.float32), stride)
    assert_relative(actual, sum(taps)[::stride, ::stride], 1e-5)


@pytest.mark.parametrize(
    ("size", "padding", "gap", "stride"),
    [
        ((8, 13), 1, 1, 1),
        ((17, 6), 2, 2, 1),
        ((1, 1), 2, 2, 1),
        ((5, 6), 0, 1, 1),
        ((5, 6), 1, 1, 2),
    ],
)
def test_a_wide_convolution_and_its_gradients_are_the_plain_ones(size, padding, gap, stride):
    rng = np.random.default_rng(0)
    x, kernel = rng.random((2, *size, 256), "f4"), rng.standard_normal((3, 3, 256, 257), "f4")
    layer = functools.partial(nn.Conv, 257, (3, 3), stride, padding, 1, gap, use_bias=False)

    def results(layer):
        y, pull = jax.vjp(lambda x, k: layer.apply({"params": {"kernel": k}}, x), x, kernel)
        return y, *pull(np.random.default_rng(1).standard_normal(y.shape, "f4"))

    for both in zip(results(layer(conv_general_dilated=convolve)), results(layer()), strict=True):
        assert_relative(*both, 1e-5)
