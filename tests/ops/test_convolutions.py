import numpy as np
import pytest

from ovwsod_jax.ops.convolutions import region_conv
from tests.support import assert_relative


@pytest.mark.parametrize(("side", "stride"), [(7, 1), (2, 1), (14, 2)])
def test_against_the_sum_over_taps(side, stride):
    rng = np.random.default_rng(0)
    x, kernel = rng.random((side, side, 3, 64)), rng.normal(size=(3, 3, 64, 5))
    padded = np.pad(x, ((1, 1), (1, 1), (0, 0), (0, 0)))
    taps = [padded[i : i + side, j : j + side] @ kernel[i, j] for i, j in np.ndindex(3, 3)]
    actual = region_conv(x.astype(np.float32), kernel.astype(np.float32), stride)
    assert_relative(actual, sum(taps)[::stride, ::stride], 1e-5)
