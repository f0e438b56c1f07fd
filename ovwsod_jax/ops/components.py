"""The connected parts of a mask, with a fixed-size result."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float


def boxes(
    mask: Bool[Array, "H W"], limit: int
) -> tuple[Float[Array, "limit 4"], Bool[Array, " limit"], Bool[Array, ""]]:
    """Boxes of the first 8-connected parts in reading order, their slots, and if more remain."""

    def take(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        left, found, count = state
        first = jnp.arange(left.size).reshape(left.shape) == left.argmax()
        part = _flood(first, left)
        spans = part.any(axis=0), part.any(axis=1)
        box = [span.argmax() for span in spans] + [
            len(span) - span[::-1].argmax() for span in spans
        ]
        return left & ~part, found.at[count].set(jnp.array(box, float)), count + 1

    # Derived from the inputs, so that inside shard_map the carry varies over the mesh.
    zero = mask[0, 0] * 0
    left, found, count = lax.while_loop(
        lambda state: state[0].any() & (state[2] < limit),
        take,
        (mask, jnp.zeros((limit, 4)) + zero, zero),
    )
    return found, jnp.arange(limit) < count, left.any()


def _flood(seed: Bool[Array, "H W"], mask: Bool[Array, "H W"]) -> Bool[Array, "H W"]:
    """Each turn fills whole runs of the mask in four directions, so a few turns are enough."""

    def along(part: Array, axis: int, reverse: bool) -> Array:
        steps = lax.broadcasted_iota(int, mask.shape, axis)
        steps = mask.shape[axis] - steps if reverse else steps + 1
        # The last pixel that is filled or outside the mask decides, and an odd number says filled.
        last = lax.cummax(jnp.where(part | ~mask, 2 * steps + part, 0), axis, reverse)
        return last % 2 == 1

    def turn(state: tuple[Array, Array]) -> tuple[Array, Array]:
        part = mask & lax.reduce_window(state[0], False, lax.bitwise_or, (3, 3), (1, 1), "SAME")
        for axis in (0, 1):
            part = along(part, axis, False) | along(part, axis, True)
        return part, jnp.any(part != state[0])

    return lax.while_loop(lambda state: state[1], turn, (seed, seed.any()))[0]
