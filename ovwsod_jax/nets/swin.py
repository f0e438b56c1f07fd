"""Swin as a detection backbone: any input size, and a map from each of the last three stages."""

from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt8

from ovwsod_jax.nets import layouts, transformer
from ovwsod_jax.nets.layouts import Layout, Rule
from ovwsod_jax.nets.pixels import normalise
from ovwsod_jax.nets.weights import Params, Tensors
from ovwsod_jax.ops.padding import inside, zero_outside

_PATCH, _WINDOW, _SHIFT, _EPSILON = 4, 7, 3, 1e-5
_APART = -100.0
_PAIR = ("plain", "shifted")


class _Block(nn.Module):
    heads: int
    shift: int
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self, x: Float[Array, "H W C"], size: Int[Array, " 2"], gains: Float[Array, " 2"]
    ) -> Float[Array, "H W C"]:
        height, width, channels = x.shape

        def dense(name: str, y: Array, features: int) -> Array:
            return nn.Dense(features, dtype=self.dtype, name=name)(y)

        y = zero_outside(nn.LayerNorm(_EPSILON, name="norm1")(x), size)
        y = transformer.padded(y, _WINDOW)
        tokens = transformer.windows(jnp.roll(y, -self.shift, (0, 1)), _WINDOW)
        qkv = dense("qkv", tokens, 3 * channels).reshape(*tokens.shape[:2], 3, self.heads, -1)
        q, k, v = jnp.unstack(qkv, axis=2)
        tokens = jax.nn.dot_product_attention(q, k, v, self._bias(y.shape, size))
        y = transformer.whole(tokens.reshape(-1, _WINDOW**2, channels), _WINDOW, y.shape[1])
        x += gains[0] * dense("out", jnp.roll(y, self.shift, (0, 1))[:height, :width], channels)
        y = dense("fc1", nn.LayerNorm(_EPSILON, name="norm2")(x), 4 * channels)
        return x + gains[1] * dense("fc2", nn.gelu(y, approximate=False), channels)

    def _bias(self, shape: tuple[int, ...], size: Array) -> Float[Array, "#N heads T T"]:
        span, init = 2 * _WINDOW - 1, nn.initializers.normal(0.02)
        table = self.param("offsets", init, (span * span, self.heads))
        place = (span * np.arange(_WINDOW)[:, None] + np.arange(_WINDOW)).ravel()
        bias = jnp.moveaxis(table[place[:, None] - place + len(table) // 2], 2, 0)[None]
        if not self.shift:
            return bias
        # What the roll wraps around is kept apart, so where it lands does not matter. The canvas
        # beyond the image's own last window is one more zone.
        rows, columns = (jnp.arange(side) < self.shift for side in shape[:2])
        zones = jnp.where(inside(shape, size + -size % _WINDOW), 2 * rows[:, None] + columns, 4)
        zones = transformer.windows(jnp.roll(zones, -self.shift, (0, 1)), _WINDOW)[:, None]
        return bias + _APART * (zones[..., None] != zones[:, :, None])


class _Pair(nn.Module):
    heads: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Array, size: Array, gains: Float[Array, "2 2"]) -> tuple[Array, None]:
        for i, name in enumerate(_PAIR):
            x = _Block(self.heads, i * _SHIFT, self.dtype, name=name)(x, size, gains[i])
        return x, None


class Swin(nn.Module):
    """The defaults are Swin-B's. Each stage doubles the `width` and the `heads`."""

    width: int = 128
    heads: int = 4
    depths: tuple[int, ...] = (2, 2, 18, 2)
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
    ) -> list[Float[Array, "_ _ _"]]:
        """C3 to C5 of an image padded to `extent`, which like the canvas is a multiple of 32."""
        return self.features(normalise(image, size, "imagenet"), extent, key)

    @nn.compact
    def features(
        self, x: Float[Array, "H W 3"], extent: Int[Array, " 2"], key: PRNGKeyArray | None = None
    ) -> list[Float[Array, "_ _ _"]]:
        def norm(name: str, y: Array) -> Array:
            return nn.LayerNorm(_EPSILON, name=name)(y)

        embed = nn.Conv(self.width, (_PATCH,) * 2, _PATCH, "VALID", dtype=self.dtype, name="patch")
        x, maps = norm("patch_norm", embed(x)), []
        gains = transformer.branch_gains(key, sum(self.depths), self.drop_path)
        for i, depth in enumerate(self.depths):
            if i:
                x = jnp.dstack([x[::2, ::2], x[1::2, ::2], x[::2, 1::2], x[1::2, 1::2]])
                merge = nn.Dense(self.width << i, False, self.dtype, name=f"merge{i}")
                x = merge(norm(f"merge_norm{i}", x)).astype(jnp.float32)
            pairs = transformer.repeated(_Pair, depth // 2, self.remat)
            own, gains = gains[:depth].reshape(-1, 2, 2), gains[depth:]
            x, _ = pairs(self.heads << i, self.dtype, name=f"stage{i}")(
                x, extent // _PATCH >> i, own
            )
            maps += [norm(f"norm{i}", x)] if i else []
        return maps


def dimensions(params: Params) -> dict[str, Any]:
    tables = [params[f"stage{i}"]["plain"]["offsets"].shape for i in range(4)]
    depths = tuple(2 * shape[0] for shape in tables)
    return dict(width=params["patch"]["kernel"].shape[-1], heads=tables[0][-1], depths=depths)


def layout(tensors: Tensors) -> Layout:
    """The names of Microsoft's release, of timm, or of a detector, which adds the output norms."""
    prefix = tensors.prefix("patch_embed.proj.weight", "patch_embed.proj.bias") or ""
    rules = layouts.layer("backbone/patch", f"{prefix}patch_embed.proj")
    rules |= layouts.norm("backbone/patch_norm", f"{prefix}patch_embed.norm")
    # timm merges patches at the start of a stage, and the others at the end of the one before.
    earlier = f"{prefix}layers.3.downsample.norm.weight" not in tensors.names

    def block(ours: str, theirs: str) -> Layout:
        own = {f"{ours}/offsets": Rule([f"{theirs}.attn.relative_position_bias_table"])}
        names = dict(qkv="attn.qkv", out="attn.proj", fc1="mlp.fc1", fc2="mlp.fc2")
        return own | layouts.block(ours, theirs, names | dict(norm1="norm1", norm2="norm2"))

    for i in range(4):
        blocks = f"{prefix}layers.{i}.blocks."
        for j, name in enumerate(_PAIR):
            starts = range(0, layouts.count(tensors, blocks), 2)
            ours = f"backbone/stage{i}/{name}"
            rules |= layouts.stacked([block(ours, f"{blocks}{start + j}") for start in starts])
        if i:
            merge = f"{prefix}layers.{i - earlier}.downsample"
            rules |= layouts.layer(f"backbone/merge{i}", f"{merge}.reduction", bias=False)
            rules |= layouts.norm(f"backbone/merge_norm{i}", f"{merge}.norm")
            rules |= layouts.norm(f"backbone/norm{i}", f"{prefix}norm{i}") if prefix else {}
    return rules
