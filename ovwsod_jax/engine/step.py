"""One update, the same on any mesh."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import AbstractMesh, Mesh
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from ovwsod_jax.engine.mesh import AXIS, REPLICATED, SHARDED
from ovwsod_jax.engine.method import Term
from ovwsod_jax.engine.optimizer import merge, norm
from ovwsod_jax.nets.weights import Params

Metrics = dict[str, Float[Array, ""]]
Loss = Callable[[Params, PyTree, PRNGKeyArray], tuple[dict[str, Term], dict[str, Array]]]


class State(NamedTuple):
    """What an update changes. Frozen parameters are not part of it."""

    params: Params
    optimizer: optax.OptState


def block_sums(
    values: Float[Array, "B n"], block_size: int
) -> tuple[Float[Array, "blocks n"], Int[Array, " B"]]:
    """The sums over each block of the global batch, and the block of each image on this device."""
    local = len(values)
    blocks = -(-local * lax.axis_size(AXIS) // block_size)
    block = (lax.axis_index(AXIS) * local + jnp.arange(local)) // block_size
    return lax.psum(jax.ops.segment_sum(values, block, blocks), AXIS), block


def block_mean(term: Term) -> Float[Array, ""]:
    """The value of a term over the global batch. A block that counts nothing adds 0."""
    total, weight = block_sums(jnp.stack([term.total, term.weight], axis=1), term.block_size)[0].T
    return jnp.mean(total / jnp.where(weight > 0, weight, 1))


def sharded_loss(loss: Loss, mesh: Mesh | AbstractMesh) -> Callable[..., tuple[Array, Metrics]]:
    """(params, batch, key) -> the total loss of a global batch, and what to log."""

    def total(params: Params, batch: PyTree, key: PRNGKeyArray) -> tuple[Array, Metrics]:
        # Each gradient is summed where its parameter is cast. Left to JAX, that is at every use,
        # inside loops too, which is slow and makes XLA's CPU collectives collide.
        terms, counters = loss(lax.pcast(params, AXIS, to="varying"), batch, key)
        values = {name: block_mean(term) for name, term in terms.items()}
        means = {name: lax.pmean(jnp.mean(each), AXIS) for name, each in counters.items()}
        return sum(values.values(), jnp.zeros(())), values | means

    # The loss is what is reduced. The gradient of a replicated parameter then comes out summed.
    specs = (REPLICATED, SHARDED, REPLICATED)
    return jax.shard_map(total, mesh=mesh, in_specs=specs, out_specs=REPLICATED)


def make_step(
    loss: Loss, optimizer: optax.GradientTransformation, mesh: Mesh | AbstractMesh, seed: int
) -> jax.stages.Wrapped:
    """(state, frozen, batch, step) -> (state, metrics). The state passed in is donated."""
    total = sharded_loss(loss, mesh)

    def update(state: State, frozen: Params, batch: PyTree, step: int) -> tuple[State, Metrics]:
        key = jax.random.fold_in(jax.random.key(seed), step)
        (value, metrics), grads = jax.value_and_grad(
            lambda params: total(merge(params, frozen), batch, key), has_aux=True
        )(state.params)
        updates, optimizer_state = optimizer.update(grads, state.optimizer, state.params)
        grad_norm = norm(jnp.stack([norm(grad) for grad in jax.tree.leaves(grads)]))
        state = State(optax.apply_updates(state.params, updates), optimizer_state)
        return state, metrics | {"loss": value, "grad_norm": grad_norm}

    return jax.jit(update, donate_argnums=0)
