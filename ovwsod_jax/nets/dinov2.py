"""DINOv2 (small, base or large) as a backbone, on a padded canvas."""

from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, UInt8

from ovwsod_jax.nets import transformer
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
        rows, columns = (_bicubic(grid[axis], patches.shape[axis]) for axis in (0, 1))
        patches += jnp.einsum("yi,xj,ijd->yxd", rows, columns, positions, precision="highest")
        summary = self.param("summary", normal, (1, self.width))
        x = jnp.concatenate([summary, patches.reshape(-1, self.width)])
        valid = jnp.append(True, inside(patches.shape, grid))
        blocks = transformer.blocks(self.depth)(
            self.width // _HEAD_WIDTH,
            4 * self.width,
            layer_scale=True,
            dtype=self.dtype,
            name="blocks",
        )
        x, _ = blocks(x, valid[None])
        return nn.LayerNorm(name="norm")(x[1:]).reshape(patches.shape), grid


def _bicubic(size: Int[Array, ""], room: int) -> Float[Array, "room 37"]:
    """PyTorch's bicubic resizing of one axis of the position grid, for a traced size."""
    centre = (jnp.arange(room) + 0.5) * (_TRAINED_GRID / size) - 0.5
    taps = jnp.floor(centre)[:, None] + jnp.arange(-1, 3)
    d, a = jnp.abs(centre[:, None] - taps), -0.75
    weights = jnp.where(d <= 1, ((a + 2) * d - a - 3) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))
    cells = jnp.clip(taps, 0, _TRAINED_GRID - 1).astype(jnp.int32)
    return jnp.sum(weights[..., None] * jax.nn.one_hot(cells, _TRAINED_GRID), axis=1)


def dimensions(params: Params) -> dict[str, Any]:
    depth, width = params["blocks"]["scale1"].shape
    return {"width": width, "depth": depth}


def load(source: str) -> Params:
    """Weights in transformers' layout, as {"backbone": ...}."""
    tensors = Tensors(source, "DINOv2")

    def block(prefix: str) -> Params:
        layers = {ours: tensors.layer(f"{prefix}.{theirs}") for ours, theirs in _LAYERS.items()}
        return layers | {f"scale{i}": tensors[f"{prefix}.layer_scale{i}.lambda1"] for i in (1, 2)}

    positions = tensors["embeddings.position_embeddings"][0]
    depth = sum(name.endswith("layer_scale1.lambda1") for name in tensors.names)
    blocks = [block(f"encoder.layer.{i}") for i in range(depth)]
    backbone = {
        "patch": tensors.layer("embeddings.patch_embeddings.projection"),
        "summary": tensors["embeddings.cls_token"][0] + positions[:1],
        "positions": positions[1:].reshape(_TRAINED_GRID, _TRAINED_GRID, -1),
        "blocks": transformer.stacked(blocks),
        "norm": tensors.layer("layernorm"),
    }
    return {"backbone": backbone}
