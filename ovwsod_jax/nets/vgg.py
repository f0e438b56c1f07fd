"""VGG16 "DC5": stride 8, with the last two stages dilated."""

from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, UInt8

from ovwsod_jax.nets.pixels import normalise
from ovwsod_jax.nets.weights import Params, Tensors
from ovwsod_jax.ops.padding import zero_outside

# Convolutions, channels, dilation, and the stride of the pool that follows (0 for none).
_STAGES = ((2, 64, 1, 2), (2, 128, 1, 2), (3, 256, 1, 2), (3, 512, 2, 1), (3, 512, 2, 0))


class Vgg16(nn.Module):
    pixels: str = "imagenet"
    dtype: DTypeLike = jnp.float32

    stride: ClassVar[int] = 8
    multiple: ClassVar[int] = 1

    @nn.compact
    def __call__(
        self, image: UInt8[Array, "H W 3"], size: Int[Array, " 2"], extent: Int[Array, " 2"]
    ) -> tuple[Float[Array, "h w 512"], Int[Array, " 2"]]:
        """The map of an image of `size` padded to `extent`, and that map's true size.

        The padding up to `extent` is part of the input, as in the authors' batches. The rest of
        the canvas changes nothing.
        """
        x = normalise(image, size, self.pixels)
        for stage, (convolutions, channels, dilation, pool) in enumerate(_STAGES, 1):
            for i in range(1, convolutions + 1):
                convolve = nn.Conv(
                    channels,
                    (3, 3),
                    padding=dilation,
                    kernel_dilation=dilation,
                    kernel_init=nn.initializers.he_normal(),
                    dtype=self.dtype,
                    name=f"vgg{stage}_conv{i}",
                )
                x = nn.relu(convolve(zero_outside(x, extent)))
            if pool:
                x = nn.max_pool(x, window_shape=(2, 2), strides=(pool, pool))
                extent = (extent - 2) // pool + 1
        return x, jnp.maximum(extent, 0)


def load(source: str) -> Params:
    """Weights in timm's layout, as {"backbone": ..., "box_head": fc6 and fc7}."""
    tensors = Tensors(source, "VGG16")
    backbone, index = {}, 0
    for stage, (convolutions, *_) in enumerate(_STAGES, 1):
        for i in range(1, convolutions + 1):
            backbone[f"vgg{stage}_conv{i}"] = tensors.layer(f"features.{index}")
            index += 2
        index += 1
    head = {}
    for name in ("fc1", "fc2"):
        # Stored as convolutions, whose (row, column, channel) order is the pooler's.
        layer = tensors.layer(f"pre_logits.{name}")
        head[name] = layer | {"kernel": layer["kernel"].reshape(-1, len(layer["bias"]))}
    return {"backbone": backbone, "box_head": head}
