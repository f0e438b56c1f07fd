"""DINOv2 (small, base or large) as a backbone, on a padded canvas."""

from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, UInt8

from ovwsod_jax.nets import layouts, transformer
from ovwsod_jax.nets.layouts import Layout, Rule
from ovwsod_jax.nets.pixels import normalise
from ovwsod_jax.nets.weights import Params, Tensors
from ovwsod_jax.ops.padding import inside

PATCH = 14
_HEAD_WIDTH = 64
_TRAINED_GRID = 37
_LAYERS = {
    "norm1": "norm1",
    "query": "attention.attention.query",
    "key": "attention.attention.key",
    "value": "attention.attention.value",
    "out": "attention.output.dense",
    "norm2": "norm2",
    "fc1": "mlp.fc1",
    "fc2": "mlp.fc2",
}


class Dinov2(nn.Module):
    width: int = 384
    depth: int = 12
    pixels: str = "imagenet"
    dtype: DTypeLike = jnp.float32

    stride: ClassVar[int] = PATCH
    multiple: ClassVar[int] = PATCH

    @nn.compact
    def __call__(
        self, image: UInt8[Array, "H W 3"], size: Int[Array, " 2"], extent: Int[Array, " 2"]
    ) -> tuple[Float[Array, "h w D"], Int[Array, " 2"]]:
        """The normalised patch tokens of an image of `size`, and their grid's true size.

        Padding is masked out of the attention, so neither it nor `extent` changes anything.
        """
        embed = nn.Conv(self.width, (PATCH, PATCH), PATCH, "VALID", dtype=self.dtype, name="patch")
        patches = embed(normalise(image, size, self.pixels))
        grid, normal = size // PATCH, nn.initializers.normal(0.02)
        positions = self.param("positions", normal, (_TRAINED_GRID, _TRAINED_GRID, self.width))
        patches += transformer.resized_positions(positions, grid, patches.shape)
        summary = self.param("summary", normal, (1, self.width))
        x = jnp.concatenate([summary, patches.reshape(-1, self.width)])
        valid = jnp.append(True, inside(patches.shape, grid))
        blocks = transformer.repeated(transformer.Block, self.depth)(
            self.width // _HEAD_WIDTH,
            4 * self.width,
            layer_scale=True,
            dtype=self.dtype,
            name="blocks",
        )
        x, _ = blocks(x, valid[None], None)
        return nn.LayerNorm(name="norm")(x[1:]).reshape(patches.shape), grid


def dimensions(params: Params) -> dict[str, Any]:
    depth, width = params["blocks"]["scale1"].shape
    return {"width": width, "depth": depth}


def layout(tensors: Tensors) -> Layout:
    """The names of transformers."""

    def block(theirs: str, ours: str = "backbone/blocks") -> Layout:
        own = {f"{ours}/scale{i}": Rule([f"{theirs}.layer_scale{i}.lambda1"]) for i in (1, 2)}
        return own | layouts.block(ours, theirs, _LAYERS)

    positions, depth = "embeddings.position_embeddings", layouts.count(tensors, "encoder.layer.")
    grid = (_TRAINED_GRID, _TRAINED_GRID, -1)
    return {
        "backbone/summary": Rule(["embeddings.cls_token", positions], lambda x, p: x[0] + p[0, :1]),
        "backbone/positions": Rule([positions], lambda p: p[0, 1:].reshape(grid)),
        **layouts.layer("backbone/patch", "embeddings.patch_embeddings.projection"),
        **layouts.stacked([block(f"encoder.layer.{i}") for i in range(depth)]),
        **layouts.norm("backbone/norm", "layernorm"),
    }
