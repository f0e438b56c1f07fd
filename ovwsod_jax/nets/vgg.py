"""VGG16 "DC5": stride 8, with the last two stages dilated."""

import re
from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, UInt8

from ovwsod_jax.nets import layouts
from ovwsod_jax.nets.layouts import Layout
from ovwsod_jax.nets.pixels import normalise
from ovwsod_jax.nets.weights import Tensors, kernel_from_torch
from ovwsod_jax.ops.convolutions import convolve, max_pool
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
                layer = nn.Conv(
                    channels,
                    (3, 3),
                    padding=dilation,
                    kernel_dilation=dilation,
                    kernel_init=nn.initializers.he_normal(),
                    dtype=self.dtype,
                    conv_general_dilated=convolve,
                    name=f"vgg{stage}_conv{i}",
                )
                x = nn.relu(layer(zero_outside(x, extent)))
            x, extent = pooled(x, extent, pool)
        return x, extent


def pooled(x: Float[Array, "H W C"], extent: Int[Array, " 2"], stride: int) -> tuple[Array, Array]:
    """A 2x2 max pool that drops an incomplete last window, and its true size; none at stride 0."""
    if not stride:
        return x, extent
    x = max_pool(x, 2, stride)
    return x, jnp.maximum((extent - 2) // stride + 1, 0)


def is_timm(tensors: Tensors) -> bool:
    """The other layouts are those of the DANCE authors, whose weights take Caffe's pixels."""
    return not any(re.search(r"vgg\d|conv\d_\d", name) for name in tensors.names)


def layout(tensors: Tensors) -> Layout:
    """The backbone, and fc6 and fc7 as the box head."""
    layers = [(stage, i) for stage, own in enumerate(_STAGES, 1) for i in range(1, own[0] + 1)]
    rules: Layout = {}
    for number, (stage, i) in enumerate(layers):
        name = f"features.{2 * number + stage - 1}" if is_timm(tensors) else f"vgg{stage}.0.conv{i}"
        rules |= layouts.layer(f"backbone/vgg{stage}_conv{i}", name)
    if not is_timm(tensors):
        rules |= layouts.box_head("box_head", "box_head.fc1", "box_head.fc2")
        return {
            path: rule._replace(names=[_find(tensors, rule.names[0])])
            for path, rule in rules.items()
        }

    def flat(weight: np.ndarray) -> np.ndarray:
        """They are stored as convolutions, whose (row, column, channel) order is the pooler's."""
        return kernel_from_torch(weight).reshape(-1, len(weight))

    for name in ("fc1", "fc2"):
        rules |= layouts.layer(f"box_head/{name}", f"pre_logits.{name}", flat)
    return rules


def _find(tensors: Tensors, name: str) -> str:
    """The tensor for `name` in one of the authors' files, which may spell it as Caffe does."""
    whole = f"{'roi_heads' if 'fc' in name else 'backbone'}.{name}"

    def plain(key: str) -> str:
        key = re.sub(r"^conv(\d)_(\d)", r"vgg\1.0.conv\2", key).replace("_", ".")
        key = re.sub(r"\.b$", ".bias", re.sub(r"\.w$", ".weight", key))
        return "." + key.replace("fc6", "box.head.fc1").replace("fc7", "box.head.fc2")

    endings = [key for key in tensors.names if plain(whole).endswith(plain(key))]
    return max(endings, key=len, default=whole)
