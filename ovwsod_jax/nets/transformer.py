"""A stack of pre-norm blocks for DINOv2 and the text towers, and what other transformers share."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ovwsod_jax.ops.swapping import swappable


@swappable
def gelu(x: Array) -> Array:
    return x / 2 * (1 + jax.lax.erf(x * 2**-0.5))


def attend_at_once(q: Array, k: Array, v: Array, visible: Bool[Array, "#T T"]) -> Array:
    return jax.nn.dot_product_attention(q, k, v, mask=visible[None])


@swappable
def attend(q: Array, k: Array, v: Array, visible: Bool[Array, "#T T"]) -> Float[Array, "T heads d"]:
    """A CPU takes one head at a time, whose scores then stay in its cache."""

    def head(inputs: tuple[Array, ...]) -> Array:
        q, k, v = inputs
        scores = jnp.matmul(q * q.shape[1] ** -0.5, k.T, preferred_element_type=jnp.float32)
        return jax.nn.softmax(scores + jnp.where(visible, 0, -1e30)).astype(v.dtype) @ v

    def in_turn(*inputs: Array) -> Array:
        return jax.lax.map(head, tuple(x.swapaxes(0, 1) for x in inputs)).swapaxes(0, 1)

    at_once = functools.partial(attend_at_once, visible=visible)
    return jax.lax.platform_dependent(q, k, v, cpu=in_turn, default=at_once)


# By their names in transformers' configs.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": gelu,
    "gelu_pytorch_tanh": nn.gelu,
    "quick_gelu": lambda x: x * nn.sigmoid(1.702 * x),
}


class Block(nn.Module):
    heads: int
    hidden: int
    activation: str = "gelu"
    epsilon: float = 1e-6
    layer_scale: bool = False
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(
        self, x: Float[Array, "T D"], visible: Bool[Array, "#T T"], _: None
    ) -> tuple[Float[Array, "T D"], None]:
        tokens, width = x.shape

        def dense(name: str, y: Array, features: int = width) -> Array:
            return nn.Dense(features, dtype=self.dtype, name=name)(y)

        def scaled(name: str, y: Array) -> Array:
            return y * self.param(name, nn.initializers.ones, (width,)) if self.layer_scale else y

        y = nn.LayerNorm(self.epsilon, name="norm1")(x)
        q, k, v = (dense(n, y).reshape(tokens, self.heads, -1) for n in ("query", "key", "value"))
        y = attend(q, k, v, visible)
        x += scaled("scale1", dense("out", y.reshape(tokens, width)))
        y = dense("fc1", nn.LayerNorm(self.epsilon, name="norm2")(x), self.hidden)
        return x + scaled("scale2", dense("fc2", ACTIVATIONS[self.activation](y))), None


def repeated[Module: nn.Module](
    block: type[Module], depth: int, remat: bool = False
) -> type[Module]:
    """`depth` blocks as one module that is compiled once. Its parameters are stacked.

    A block maps (x, what all blocks share, its own row of an array or None) to (x, None). With
    `remat`, the backward pass computes each block again, and only their inputs are kept.
    """
    return nn.scan(
        nn.remat(block, prevent_cse=False) if remat else block,
        variable_axes={"params": 0},
        split_rngs={"params": True},
        in_axes=(nn.broadcast, 0),
        length=depth,
    )


def branch_gains(key: PRNGKeyArray | None, depth: int, rate: float) -> Float[Array, "depth 2"]:
    """Stochastic depth for one image, rising from 0 to `rate`. With no key, nothing is dropped."""
    if key is None or not rate:
        return jnp.ones((depth, 2))
    kept = 1 - jnp.linspace(0, rate, depth)[:, None]
    return jax.random.bernoulli(key, kept, (depth, 2)) / kept


def windows(x: Float[Array, "H W *C"], side: int) -> Float[Array, "N T *C"]:
    """A map whose sides are multiples of `side`, as the tokens of each window."""
    height, width, *rest = x.shape
    x = x.reshape(height // side, side, width // side, side, *rest)
    return x.swapaxes(1, 2).reshape(-1, side * side, *rest)


def whole(x: Float[Array, "N T C"], side: int, width: int) -> Float[Array, "H W C"]:
    """Undoes `windows`."""
    x = x.reshape(-1, width // side, side, side, x.shape[-1])
    return x.swapaxes(1, 2).reshape(-1, width, x.shape[-1])


def padded(x: Float[Array, "H W C"], side: int) -> Float[Array, "_ _ C"]:
    return jnp.pad(x, ((0, -x.shape[0] % side), (0, -x.shape[1] % side), (0, 0)))


def resized_positions(
    positions: Float[Array, "P P D"], grid: Int[Array, " 2"], room: tuple[int, ...]
) -> Float[Array, "h w D"]:
    """PyTorch's bicubic resizing to a traced `grid`, on a canvas with this much `room`."""

    def axis(size: Array, room: int) -> Array:
        centre = (jnp.arange(room) + 0.5) * (len(positions) / size) - 0.5
        taps = jnp.floor(centre)[:, None] + jnp.arange(-1, 3)
        d, a = jnp.abs(centre[:, None] - taps), -0.75
        near, far = ((a + 2) * d - a - 3) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
        cells = jax.nn.one_hot(jnp.clip(taps, 0, len(positions) - 1).astype(int), len(positions))
        return jnp.sum(jnp.where(d <= 1, near, far)[..., None] * cells, axis=1)

    rows, columns = axis(grid[0], room[0]), axis(grid[1], room[1])
    return jnp.einsum("yi,xj,ijd->yxd", rows, columns, positions, precision="highest")
