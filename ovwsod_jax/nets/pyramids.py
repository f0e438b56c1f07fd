"""Feature pyramids up to P7. The canvas beyond an image's extent changes nothing."""

from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from ovwsod_jax.nets import layouts
from ovwsod_jax.nets.layouts import Layout
from ovwsod_jax.ops.convolutions import convolve, max_pool
from ovwsod_jax.ops.padding import zero_outside

Maps = list[Float[Array, "_ _ _"]]

# Images are padded to a multiple of this, so that the sides of P2 to P5 halve exactly.
MULTIPLE = 32
_UNIFORM = nn.initializers.lecun_uniform()
_SMALL = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


def level_size(extent: Int[Array, " 2"], level: int) -> Int[Array, " 2"]:
    return -(-extent // 2**level)


def conv3x3(
    name: str, x: Float[Array, "H W C"], size: Int[Array, " 2"], features: int, **options: Any
) -> Float[Array, "h w features"]:
    """A convolution of the calling module, on a map whose true `size` is known."""
    return nn.Conv(
        features, (3, 3), padding=1, name=name, conv_general_dilated=convolve, **options
    )(zero_outside(x, size))


class Upsample(nn.Module):
    """A 2x2 transposed convolution with stride 2: each cell becomes four."""

    features: int
    variance: float
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Float[Array, "*N H W C"]) -> Float[Array, "*N 2*H 2*W features"]:
        *lead, height, width, channels = x.shape
        init = nn.initializers.normal((self.variance / (4 * self.features)) ** 0.5)
        kernel = self.param("kernel", init, (channels, 2, 2, self.features)).astype(self.dtype)
        bias = self.param("bias", nn.initializers.zeros, (self.features,)).astype(self.dtype)
        y = jnp.einsum("...yxc,cijd->...yixjd", x.astype(self.dtype), kernel)
        return y.reshape(*lead, 2 * height, 2 * width, -1) + bias


class _Pyramid(nn.Module):
    channels: int = 256
    dtype: DTypeLike = jnp.float32

    def _topped(self, maps: Maps, extent: Int[Array, " 2"]) -> Maps:
        options: Any = dict(
            features=self.channels, strides=2, kernel_init=_UNIFORM, dtype=self.dtype
        )
        p6 = conv3x3("p6", maps[-1], level_size(extent, 5), **options)
        return [*maps, p6, conv3x3("p7", nn.relu(p6), level_size(extent, 6), **options)]

    @staticmethod
    def _top_layout() -> Layout:
        p6, p7 = (layouts.layer(f"pyramid/{n}", f"backbone.top_block.{n}") for n in ("p6", "p7"))
        return p6 | p7


class Fpn(_Pyramid):
    """P3 to P7 from C3 to C5."""

    lowest: ClassVar[int] = 3

    @nn.compact
    def __call__(self, maps: Maps, extent: Int[Array, " 2"]) -> Maps:
        options: dict[str, Any] = dict(
            features=self.channels, kernel_init=_UNIFORM, dtype=self.dtype
        )
        outputs, above = [], None
        for level, x in zip((5, 4, 3), maps[::-1], strict=True):
            x = nn.Dense(name=f"lateral{level}", **options)(x)
            above = x if above is None else x + above.repeat(2, axis=0).repeat(2, axis=1)
            outputs.append(conv3x3(f"output{level}", above, level_size(extent, level), **options))
        return self._topped(outputs[::-1], extent)

    @classmethod
    def layout(cls) -> Layout:
        rules = cls._top_layout()
        for level in (3, 4, 5):
            rules |= layouts.pointwise(f"pyramid/lateral{level}", f"backbone.fpn_lateral{level}")
            rules |= layouts.layer(f"pyramid/output{level}", f"backbone.fpn_output{level}")
        return rules


class SimplePyramid(_Pyramid):
    """P2 to P7 from one map of stride 16."""

    lowest: ClassVar[int] = 2

    @nn.compact
    def __call__(self, maps: Maps, extent: Int[Array, " 2"]) -> Maps:
        def up(name: str, y: Array) -> Array:
            return Upsample(y.shape[2] // 2, 1 / 3, self.dtype, name=name)(y)

        (x,), outputs = maps, []
        finest = nn.gelu(nn.LayerNorm(name="up_norm")(up("up2_first", x)), approximate=False)
        scaled = up("up2", finest), up("up3", x), x, max_pool(x, 2, 2)
        options: dict[str, Any] = dict(use_bias=False, kernel_init=_SMALL, dtype=self.dtype)
        for level, y in enumerate(scaled, 2):
            y = nn.Dense(self.channels, name=f"lateral{level}", **options)(y)
            y = nn.LayerNorm(name=f"lateral_norm{level}")(y)
            y = conv3x3(f"output{level}", y, level_size(extent, level), self.channels, **options)
            outputs.append(nn.LayerNorm(dtype=self.dtype, name=f"output_norm{level}")(y))
        return self._topped(outputs, extent)

    @classmethod
    def layout(cls) -> Layout:
        rules = cls._top_layout() | layouts.norm("pyramid/up_norm", "backbone.simfp_2.1")
        for ours, theirs in dict(up2_first="2.0", up2="2.3", up3="3.0").items():
            rules |= layouts.upsampling(f"pyramid/{ours}", f"backbone.simfp_{theirs}")
        for level, place in {2: 4, 3: 1, 4: 0, 5: 1}.items():
            lateral, output = (f"backbone.simfp_{level}.{place + i}" for i in (0, 1))
            rules |= layouts.pointwise(f"pyramid/lateral{level}", lateral, bias=False)
            rules |= layouts.layer(f"pyramid/output{level}", output, bias=False)
            rules |= layouts.norm(f"pyramid/lateral_norm{level}", f"{lateral}.norm")
            rules |= layouts.norm(f"pyramid/output_norm{level}", f"{output}.norm")
        return rules
