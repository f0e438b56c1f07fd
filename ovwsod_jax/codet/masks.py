"""The mask head, for one image: 28x28 logits per region, which all classes share."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from ovwsod_jax.nets.pyramids import Maps, Upsample
from ovwsod_jax.ops.polygons import Outline, rasterise
from ovwsod_jax.ops.roi_align import pyramid_roi_align

SIDE = 28


class MaskHead(nn.Module):
    stride: int
    channels: int = 256
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(
        self, maps: Maps, size: Int[Array, " 2"], boxes: Float[Array, "R 4"]
    ) -> Float[Array, "R 28 28"]:
        x = pyramid_roi_align(maps, boxes, stride=self.stride, bins=SIDE // 2, size=size)
        init = nn.initializers.variance_scaling(2, "fan_out", "normal")
        for i in range(4):
            conv = nn.Conv(
                self.channels,
                (3, 3),
                padding=1,
                kernel_init=init,
                dtype=self.dtype,
                name=f"conv{i}",
            )
            x = nn.relu(conv(x))
        x = nn.relu(Upsample(self.channels, 2, self.dtype, name="up")(x))
        return nn.Dense(1, kernel_init=nn.initializers.normal(0.001), name="logits")(x)[..., 0]


def loss(
    logits: Float[Array, "R 28 28"],
    boxes: Float[Array, "R 4"],
    outlines: Outline,
    counted: Bool[Array, " R"],
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """The sum over the `counted` regions, each against its object's outline, and their pixels."""
    wanted, counted = (
        jax.vmap(rasterise, (0, 0, None))(outlines, boxes, SIDE),
        counted[:, None, None],
    )
    surprise = optax.sigmoid_binary_cross_entropy(jnp.where(counted, logits, 0), wanted)
    return surprise.sum(where=counted), counted.sum(dtype=jnp.float32) * SIDE**2
