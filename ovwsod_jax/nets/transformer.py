"""A stack of pre-norm transformer blocks, for DINOv2 and the text towers."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from ovwsod_jax.nets.weights import Params

# By their names in transformers' configs.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": functools.partial(nn.gelu, approximate=False),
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
        self, x: Float[Array, "T D"], visible: Bool[Array, "#T T"]
    ) -> tuple[Float[Array, "T D"], None]:
        tokens, width = x.shape

        def dense(name: str, y: Array, features: int = width) -> Array:
            return nn.Dense(features, dtype=self.dtype, name=name)(y)

        def scaled(name: str, y: Array) -> Array:
            return y * self.param(name, nn.initializers.ones, (width,)) if self.layer_scale else y

        y = nn.LayerNorm(self.epsilon, name="norm1")(x)
        q, k, v = (dense(n, y).reshape(tokens, self.heads, -1) for n in ("query", "key", "value"))
        y = jax.nn.dot_product_attention(q, k, v, mask=visible[None])
        x += scaled("scale1", dense("out", y.reshape(tokens, width)))
        y = dense("fc1", nn.LayerNorm(self.epsilon, name="norm2")(x), self.hidden)
        return x + scaled("scale2", dense("fc2", ACTIVATIONS[self.activation](y))), None


def blocks(depth: int) -> type[Block]:
    """`depth` blocks as one module that is compiled once. Its parameters are `stacked`."""
    return nn.scan(
        Block,
        variable_axes={"params": 0},
        split_rngs={"params": True},
        in_axes=nn.broadcast,
        length=depth,
    )


def stacked(layers: list[Params]) -> Params:
    return jax.tree.map(lambda *each: np.stack(each), *layers)
