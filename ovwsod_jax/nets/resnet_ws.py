"""ResNet-WS: stride 8, with pools in place of strides and the last two stages dilated."""

import itertools
from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, UInt8

from ovwsod_jax.nets import layouts
from ovwsod_jax.nets.layouts import Layout
from ovwsod_jax.nets.pixels import normalise
from ovwsod_jax.nets.resnet import FrozenConv
from ovwsod_jax.nets.vgg import pooled
from ovwsod_jax.nets.weights import Params, Tensors
from ovwsod_jax.ops.padding import zero_outside

BLOCKS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}
# The dilation of res2 to res5, and the stride of the pool that follows (0 for none).
_STAGES = ((1, 2), (1, 1), (2, 0), (2, 0))


class ResNetWs(nn.Module):
    depth: int = 50
    pixels: str = "caffe"
    dtype: DTypeLike = jnp.float32

    stride: ClassVar[int] = 8
    multiple: ClassVar[int] = 1

    def __call__(
        self, image: UInt8[Array, "H W 3"], size: Int[Array, " 2"], extent: Int[Array, " 2"]
    ) -> tuple[Float[Array, "h w C"], Int[Array, " 2"]]:
        """The map of an image of `size` padded to `extent`, and that map's true size."""
        return self.features(normalise(image, size, self.pixels), extent)

    @nn.compact
    def features(
        self, x: Float[Array, "H W 3"], extent: Int[Array, " 2"]
    ) -> tuple[Float[Array, "h w C"], Int[Array, " 2"]]:
        def conv(name: str, x: Array, width: int, side: int, **options: Any) -> Array:
            x = zero_outside(x, extent) if side > 1 else x
            return FrozenConv(width, side, dtype=self.dtype, name=name, **options)(x)

        gain = 1.0 if self.pixels == "imagenet" else 1 / 64
        x, extent = nn.relu(conv("stem_conv1", x, 64, 3, stride=2, gain=gain)), -(-extent // 2)
        x = nn.relu(conv("stem_conv3", nn.relu(conv("stem_conv2", x, 64, 3)), 64, 3))
        x, extent = pooled(x, extent, 2)
        for stage, (dilation, pool) in enumerate(_STAGES):
            *inner, (width, side) = _branch(self.depth, stage)
            for block in range(BLOCKS[self.depth][stage]):
                name, y = f"res{stage + 2}_{block}", x
                for i, shape in enumerate(inner, 1):
                    y = nn.relu(conv(f"{name}_conv{i}", y, *shape, dilation=dilation))
                # The small gain keeps a network with random weights in range.
                y = conv(f"{name}_conv{i + 1}", y, width, side, dilation=dilation, gain=0.1)
                x = nn.relu(
                    y + (x if x.shape[2] == width else conv(f"{name}_shortcut", x, width, 1))
                )
            x, extent = pooled(x, extent, pool)
        return x, extent


def _branch(depth: int, stage: int) -> list[tuple[int, int]]:
    """The width and side of each convolution of a block."""
    width = 64 << stage
    return [(width, 3)] * 2 if depth < 50 else [(width, 1), (width, 3), (4 * width, 1)]


def dimensions(params: Params) -> dict[str, Any]:
    convolutions = sum(name.startswith("res") and "conv" in name for name in params)
    return {"depth": convolutions + 2}


def layout(tensors: Tensors) -> Layout:
    """The DANCE authors' names, with the box head if the file has one."""
    prefix = tensors.prefix("stem.conv1.weight", "stem.conv2.weight") or ""
    blocks = tuple(layouts.count(tensors, f"{prefix}res{stage}.") for stage in range(2, 6))
    basic = tensors.prefix("res2.0.conv3.weight", "res2.1.conv3.weight") is None
    depths = [depth for depth in BLOCKS if (depth < 50) == basic]
    depth = min(depths, key=lambda each: abs(sum(BLOCKS[each]) - sum(blocks)))
    names = [f"stem.conv{i}" for i in (1, 2, 3)]
    for stage, count in enumerate(BLOCKS[depth]):
        layers = itertools.product(range(count), range(1, len(_branch(depth, stage)) + 1))
        names += [f"res{stage + 2}.{block}.conv{i}" for block, i in layers]
        names += [f"res{stage + 2}.0.shortcut"] * bool(stage or not basic)
    rules: Layout = {}
    for name in names:
        norm = layouts.batch_norm(f"{prefix}{name}.norm")
        rules |= layouts.frozen_conv(
            f"backbone/{name.replace('.', '_')}", f"{prefix}{name}.weight", norm
        )
    if (head := tensors.prefix("fc1.weight")) is not None:
        rules |= layouts.box_head("box_head", f"{head}fc1", f"{head}fc2")
    return rules
