"""A head on regions: pooling, then two dense layers."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, PyTree

from ovwsod_jax.ops.packing import packed_product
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

    def setup(self) -> None:
        self.fc1, self.fc2 = _Dense(self.width, self.dtype), _Dense(self.width, self.dtype)
        if self.channels:
            self.norm, self.narrow = nn.LayerNorm(), _Dense(self.channels, self.dtype)

    def __call__(
        self, features: PyTree, size: Int[Array, " 2"], boxes: Float[Array, "R 4"]
    ) -> Float[Array, "R width"]:
        return self.mix(self.pool(features, size, boxes))

    def pool(
        self, features: PyTree, size: Int[Array, " 2"], boxes: Float[Array, "R 4"]
    ) -> Float[Array, "R F"]:
        if self.channels:
            features = self.narrow(self.norm(zero_outside(features, size).astype(jnp.float32)))
        margin = self.context * (boxes[:, 2:] - boxes[:, :2])
        boxes += jnp.concatenate([-margin, margin], axis=1)
        pool: Any = {"max": roi_pool, "mean": roi_align, "pyramid": pyramid_roi_align}[self.pooler]
        features = jax.tree.map(lambda x: x.astype(self.dtype), features)
        x = pool(features, boxes, stride=self.stride, bins=self.bins, size=size)
        return x.reshape(boxes.shape[0], -1)

    def mix(
        self, x: Float[Array, "R F"], valid: Bool[Array, " R"] | None = None
    ) -> Float[Array, "R width"]:
        """With `valid`, most other rows are skipped."""
        return nn.relu(self.fc2(nn.relu(self.fc1(x, valid)), valid))


class _Dense(nn.Module):
    width: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Array, valid: Array | None = None) -> Array:
        kernel = self.param("kernel", nn.initializers.lecun_uniform(), (x.shape[-1], self.width))
        bias = self.param("bias", nn.initializers.zeros, (self.width,))
        x, kernel, bias = (each.astype(self.dtype) for each in (x, kernel, bias))
        return (x @ kernel if valid is None else packed_product(x, kernel, valid)) + bias
