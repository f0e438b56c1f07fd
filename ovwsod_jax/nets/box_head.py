"""A head on regions: pooling, then two dense layers."""

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from ovwsod_jax.ops.padding import zero_outside
from ovwsod_jax.ops.roi_align import roi_align
from ovwsod_jax.ops.roi_pool import roi_pool


class BoxHead(nn.Module):
    """A feature per box. The defaults are VGG16's fc6 and fc7.

    Attributes:
      pooler: "max" for ROIPool, "mean" for ROIAlign.
      context: Each side of a box moves outwards by this share of its size before pooling.
      channels: A learnt projection narrows the map to this before pooling; 0 for none.
    """

    stride: int
    width: int = 4096
    pooler: str = "max"
    bins: int = 7
    context: float = 0.0
    channels: int = 0
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(
        self, features: Float[Array, "h w D"], size: Int[Array, " 2"], boxes: Float[Array, "R 4"]
    ) -> Float[Array, "R width"]:
        def dense(name: str, width: int, x: Array) -> Array:
            init = nn.initializers.lecun_uniform()
            return nn.Dense(width, kernel_init=init, dtype=self.dtype, name=name)(x)

        if self.channels:
            features = nn.LayerNorm(name="norm")(zero_outside(features, size).astype(jnp.float32))
            features = dense("narrow", self.channels, features)
        margin = self.context * (boxes[:, 2:] - boxes[:, :2])
        boxes += jnp.concatenate([-margin, margin], axis=1)
        pool = roi_pool if self.pooler == "max" else roi_align
        x = pool(features.astype(self.dtype), boxes, stride=self.stride, bins=self.bins, size=size)
        x = nn.relu(dense("fc1", self.width, x.reshape(len(boxes), -1)))
        return nn.relu(dense("fc2", self.width, x))
