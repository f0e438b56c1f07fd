"""EVA02 as a detection backbone: rotary positions, and attention in windows or over the image."""

import math
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt8

from ovwsod_jax.nets import layouts, transformer
from ovwsod_jax.nets.layouts import Layout, Rule
from ovwsod_jax.nets.pixels import normalise
from ovwsod_jax.nets.weights import Params, Tensors
from ovwsod_jax.ops.padding import inside, zero_outside

_PATCH, _TRAINED_GRID, _ROTARY_SPAN = 16, 14, 16
# Two blocks attend within windows, and each third one over the whole image.
_TRIPLE = ("first", "second", "global")
# The most queries whose scores are held at once. All 6,400 of a large image would take 2.6 GB.
_QUERIES = 1024


class _Block(nn.Module):
    hidden: int
    head_width: int
    window: int
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self, x: Float[Array, "H W C"], grid: Int[Array, " 2"], gains: Float[Array, " 2"]
    ) -> Float[Array, "H W C"]:
        (height, width, channels), side = x.shape, self.window

        def dense(name: str, y: Array, features: int = channels) -> Array:
            return nn.Dense(features, name != "key", self.dtype, name=name)(y)

        y = zero_outside(nn.LayerNorm(name="norm1")(x), grid)
        if side:
            y = transformer.padded(y, side)
            tokens, angles = transformer.windows(y, side), self._angles((side, side), side)
        else:
            tokens, angles = y.reshape(1, -1, channels), self._angles((height, width), grid)
        heads = (*tokens.shape[:2], -1, self.head_width)
        q, k, v = (dense(name, tokens).reshape(heads) for name in ("query", "key", "value"))
        q, k = _turn(q, angles), _turn(k, angles)
        if side:
            each = jax.vmap(transformer.attend, (0, 0, 0, None))
            tokens = each(q, k, v, jnp.ones((1, side * side), bool)).reshape(tokens.shape)
            y = transformer.whole(tokens, side, y.shape[1])[:height, :width]
        else:
            y = _attend(q[0], k[0], v[0], inside(x.shape, grid).ravel()).reshape(x.shape)
        x += gains[0] * dense("out", y)
        y = nn.LayerNorm(name="norm2")(x)
        y = nn.silu(dense("gate", y, self.hidden)) * dense("fc1", y, self.hidden)
        return x + gains[1] * dense("fc2", nn.LayerNorm(name="norm3")(y))

    def _angles(self, room: tuple[int, int], size: Array | int) -> Float[Array, "T 1 d/2"]:
        """The first half of a head's pairs of channels turn with the row, the rest the column."""
        count = self.head_width // 4
        places = jnp.indices(room).reshape(2, -1).T * (_ROTARY_SPAN / size)
        return (places[..., None] * 1e4 ** (-jnp.arange(count) / count)).reshape(len(places), 1, -1)


def _turn(x: Float[Array, "N T heads d"], angles: Float[Array, "T 1 d/2"]) -> Array:
    u, v = jnp.unstack(x.reshape(*x.shape[:-1], -1, 2), axis=-1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.stack([u * cos - v * sin, v * cos + u * sin], -1).reshape(x.shape).astype(x.dtype)


def _attend(q: Array, k: Array, v: Array, visible: Bool[Array, " T"]) -> Float[Array, "T heads d"]:
    @jax.checkpoint
    def some(q: Array) -> Array:
        return transformer.attend(q, k, v, visible[None])

    chunk = max(n for n in range(1, _QUERIES + 1) if len(q) % n == 0)
    return lax.map(some, q.reshape(-1, chunk, *q.shape[1:])).reshape(q.shape)


class _Triple(nn.Module):
    hidden: int
    head_width: int
    window: int
    remat: bool
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Array, grid: Array, gains: Float[Array, "3 2"]) -> tuple[Array, None]:
        block = nn.remat(_Block) if self.remat else _Block
        for name, own in zip(_TRIPLE, gains, strict=True):
            window = 0 if name == "global" else self.window
            x = block(self.hidden, self.head_width, window, self.dtype, name=name)(x, grid, own)
        return x, None


class Eva02(nn.Module):
    """The defaults are EVA02-L's. With `remat`, the backward pass computes each block again."""

    width: int = 1024
    depth: int = 24
    hidden: int = 2730
    head_width: int = 64
    window: int = 32
    drop_path: float = 0.0
    remat: bool = False
    dtype: DTypeLike = jnp.float32

    multiple: ClassVar[int] = 1

    def __call__(
        self,
        image: UInt8[Array, "H W 3"],
        size: Int[Array, " 2"],
        extent: Int[Array, " 2"],
        key: PRNGKeyArray | None = None,
    ) -> list[Float[Array, "h w C"]]:
        """The one map of an image padded to `extent`, over which the positions are stretched."""
        return self.features(normalise(image, size, "imagenet"), extent, key)

    @nn.compact
    def features(
        self, x: Float[Array, "H W 3"], extent: Int[Array, " 2"], key: PRNGKeyArray | None = None
    ) -> list[Float[Array, "h w C"]]:
        embed = nn.Conv(self.width, (_PATCH,) * 2, _PATCH, "VALID", dtype=self.dtype, name="patch")
        shape = (_TRAINED_GRID, _TRAINED_GRID, self.width)
        positions = self.param("positions", nn.initializers.normal(0.02), shape)
        x, grid = embed(x), extent // _PATCH
        x += transformer.resized_positions(positions, grid, x.shape)
        gains = transformer.branch_gains(key, self.depth, self.drop_path).reshape(-1, 3, 2)
        triples = transformer.repeated(_Triple, len(gains))(
            self.hidden, self.head_width, self.window, self.remat, self.dtype, name="blocks"
        )
        return [triples(x, grid, gains)[0]]


def dimensions(params: Params) -> dict[str, Any]:
    triples, width, hidden = params["blocks"]["first"]["gate"]["kernel"].shape
    return dict(width=width, depth=3 * triples, hidden=hidden)


def layout(tensors: Tensors) -> Layout:
    """The names of BAAI's release, with patches of 16 pixels."""
    prefix = tensors.prefix("patch_embed.proj.weight", "patch_embed.proj.bias") or ""

    def square(positions: Any) -> Any:
        return positions[0, 1:].reshape(math.isqrt(positions.shape[1]), -1, positions.shape[2])

    def block(ours: str, theirs: str) -> Layout:
        own = {f"{ours}/{n}/bias": Rule([f"{theirs}.attn.{n[0]}_bias"]) for n in ("query", "value")}
        for name in ("query", "key", "value"):
            own |= layouts.layer(f"{ours}/{name}", f"{theirs}.attn.{name[0]}_proj", bias=False)
        names = dict(out="attn.proj", gate="mlp.w1", fc1="mlp.w2", fc2="mlp.w3")
        names |= dict(norm1="norm1", norm2="norm2", norm3="mlp.ffn_ln")
        return own | layouts.block(ours, theirs, names)

    rules = layouts.layer("backbone/patch", f"{prefix}patch_embed.proj")
    rules["backbone/positions"] = Rule([f"{prefix}pos_embed"], square)
    starts = range(0, layouts.count(tensors, f"{prefix}blocks."), 3)
    for i, name in enumerate(_TRIPLE):
        ours = f"backbone/blocks/{name}"
        rules |= layouts.stacked([block(ours, f"{prefix}blocks.{start + i}") for start in starts])
    return rules
