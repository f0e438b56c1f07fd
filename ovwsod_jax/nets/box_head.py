"""A head on regions: pooling, then two dense layers."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PyTree

from ovwsod_jax.ops.padding import zero_outside
from ovwsod_jax.ops.roi_align import pyramid_roi_align, roi_align
from ovwsod_jax.ops.roi_pool import roi_pool


class BoxHead(nn.Module):
    """A feature per box. The defaults are VGG16's fc6 and fc7.

    Attributes:
      pooler: "max" for ROIPool, "mean" for ROIAlign, or "pyramid" for that on a list of maps.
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
        self, features: PyTree, size: Int[Array, " 2"], boxes: Float[Array, "R 4"]
    ) -> Float[Array, "R width"]:
        def dense(name: str, width: int, x: Array) -> Array:
            init = nn.initializers.lecun_uniform()
            return nn.Dense(width, kernel_init=init, dtype=self.dtype, name=name)(x)

        if self.channels:
            features = nn.LayerNorm(name="norm")(zero_outside(features, size).astype(jnp.float32))
            features = dense("narrow", self.channels, features)
        margin = self.context * (boxes[:, 2:] - boxes[:, :2])
        boxes += jnp.concatenate([-margin, margin], axis=1)
        pool: Any = {"max": roi_pool, "mean": roi_align, "pyramid": pyramid_roi_align}[self.pooler]
        features = jax.tree.map(lambda x: x.astype(self.dtype), features)
        x = pool(features, boxes, stride=self.stride, bins=self.bins, size=size)
        x = nn.relu(dense("fc1", self.width, x.reshape(boxes.shape[0], -1)))
        return nn.relu(dense("fc2", self.width, x))
