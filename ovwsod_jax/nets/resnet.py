"""ResNet-50 with frozen batch norms: whole, or cut after res4 ("C4") with res5 on regions."""

from collections.abc import Callable
from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt8

from ovwsod_jax.nets.pixels import normalise
from ovwsod_jax.nets.weights import CONSTANTS
from ovwsod_jax.ops.convolutions import convolve, max_pool, pointwise, region_conv
from ovwsod_jax.ops.padding import zero_outside
from ovwsod_jax.ops.roi_align import roi_align

DEPTHS = {"res2": 3, "res3": 4, "res4": 6, "res5": 3}
# By whether the layout is MSRA's. So the parameters themselves say how they must be run.
STEMS = {True: "stem_msra", False: "stem"}

# (map, step) -> every step-th row and column of the map, or of each region's 14x14 bins.
_Pool = Callable[[Array, int], Array]


class FrozenConv(nn.Module):
    """A convolution with the frozen batch norm after it folded in."""

    features: int
    side: int = 1
    stride: int = 1
    gain: float = 1.0
    dtype: DTypeLike = jnp.float32
    dilation: int = 1

    @nn.compact
    def __call__(self, x: Array, pool: Callable[[Array], Array] = lambda x: x) -> Array:
        """`pool` must be linear. It comes before the bias, since it pads with zeros."""
        shape = (self.side, self.side, x.shape[-1], self.features)
        kernel = self.param("kernel", nn.initializers.he_normal(), shape)
        scale = self.variable(CONSTANTS, "scale", jnp.full, self.features, self.gain, "float32")
        bias = self.variable(CONSTANTS, "bias", jnp.zeros, self.features)
        x, kernel = x.astype(self.dtype), (kernel * scale.value).astype(self.dtype)
        if self.side == 1:
            y = pointwise(x, kernel[0, 0])
        elif x.ndim == 4:
            y = region_conv(x, kernel, self.stride)
        else:
            strides, padding = (self.stride,) * 2, ((self.side // 2 * self.dilation,) * 2,) * 2
            gaps, axes = (self.dilation,) * 2, ("NHWC", "HWIO", "NHWC")
            y = convolve(
                x[None], kernel, strides, padding, rhs_dilation=gaps, dimension_numbers=axes
            )[0]
        return pool(y) + bias.value.astype(self.dtype)


class _Stage(nn.Module):
    """Bottlenecks, of which the first has the stride and a learnt shortcut."""

    depth: int
    inner: int
    outer: int
    stride: int
    msra: bool
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self, x: Array, size: Int[Array, " 2"] | None = None, pool: _Pool | None = None
    ) -> Array:
        """The stage on a map whose true `size` is known, or on the regions that `pool` cuts."""

        def conv(
            name: str, width: int, side: int = 1, stride: int = 1, gain: float = 1
        ) -> FrozenConv:
            return FrozenConv(width, side, stride, gain, self.dtype, name=name)

        def entry(layer: FrozenConv, step: int) -> Array:
            # A 1x1 convolution commutes with pooling, and a map has fewer cells than its regions.
            if pool:
                return layer(x, lambda y: pool(y, step))
            return layer(lax.slice(x, (0, 0, 0), x.shape, (step, step, 1)))

        early, late = (self.stride, 1) if self.msra else (1, self.stride)
        y = entry(conv("0_conv1", self.inner), early)
        x = entry(conv("0_shortcut", self.outer), self.stride)
        for i in range(self.depth):
            y = nn.relu(conv(f"{i}_conv1", self.inner)(x) if i else y)
            if size is not None:
                y = zero_outside(y, -(-size // (self.stride if i else early)))
            y = nn.relu(conv(f"{i}_conv2", self.inner, 3, 1 if i else late)(y))
            # The small gain keeps a network with random weights in range.
            x = nn.relu(x + conv(f"{i}_conv3", self.outer, gain=0.1)(y))
        return x


class _Trunk(nn.Module):
    """The stem and the stages.

    Attributes:
      stem, inner, outer: The widths of the stem and of res2. Each later stage doubles them.
      msra: The layout of MSRA's weights: BGR pixels, and strides in the 1x1 convolutions.
        Otherwise it is torchvision's: standardised RGB, and strides in the 3x3 ones.
    """

    stem: int = 64
    inner: int = 64
    outer: int = 256
    msra: bool = True
    dtype: DTypeLike = jnp.float32

    multiple: ClassVar[int] = 1

    @nn.compact
    def stages(
        self,
        image: UInt8[Array, "H W 3"],
        size: Int[Array, " 2"],
        extent: Int[Array, " 2"],
        count: int,
    ) -> list[Float[Array, "_ _ _"]]:
        """The maps of the first `count` stages, for an image of `size` padded to `extent`.

        The padding up to `extent` is part of the input, as in the authors' batches. The rest of
        the canvas changes nothing.
        """
        x = normalise(image, size, "msra" if self.msra else "imagenet")
        gain = 1 / 64 if self.msra else 1.0
        x = nn.relu(FrozenConv(self.stem, 7, 2, gain, self.dtype, name=STEMS[self.msra])(x))
        x = max_pool(zero_outside(x, -(-extent // 2)), 3, 2, 1)
        maps, extent = [], -(-extent // 4)
        for i, name in enumerate(list(DEPTHS)[:count]):
            widths, stride = (self.inner << i, self.outer << i), 2 if i else 1
            x = _Stage(DEPTHS[name], *widths, stride, self.msra, self.dtype, name=name)(x, extent)
            maps.append(x)
            extent = -(-extent // stride)
        return maps


class ResNetC4(_Trunk):
    stride: ClassVar[int] = 16

    def __call__(
        self, image: UInt8[Array, "H W 3"], size: Int[Array, " 2"], extent: Int[Array, " 2"]
    ) -> tuple[Float[Array, "h w C"], Int[Array, " 2"]]:
        """res4, and its true size."""
        return self.stages(image, size, extent, 3)[-1], -(-extent // self.stride)


class ResNet(_Trunk):
    def __call__(
        self,
        image: UInt8[Array, "H W 3"],
        size: Int[Array, " 2"],
        extent: Int[Array, " 2"],
        key: PRNGKeyArray | None = None,
    ) -> list[Float[Array, "_ _ _"]]:
        """res3, res4 and res5."""
        return self.stages(image, size, extent, 4)[1:]


class Res5(nn.Module):
    """A feature per box: ROIAlign to 14x14, res5, and the mean. Unread bins are not pooled."""

    inner: int = 512
    outer: int = 2048
    msra: bool = True
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(
        self, features: Float[Array, "h w C"], size: Int[Array, " 2"], boxes: Float[Array, "R 4"]
    ) -> Float[Array, "R outer"]:
        def pool(x: Array, step: int) -> Array:
            pooled = roi_align(x, boxes, stride=ResNetC4.stride, bins=14, step=step, size=size)
            return jnp.moveaxis(pooled, 0, 2)

        stage = _Stage(
            DEPTHS["res5"], self.inner, self.outer, 2, self.msra, self.dtype, name="res5"
        )
        x = stage(zero_outside(features, size), pool=pool)
        # On a CPU a product is several times as fast as a reduction over the leading axes.
        total = jnp.tensordot(jnp.ones(x.shape[:2], x.dtype), x, preferred_element_type=jnp.float32)
        return total / len(x) ** 2
