"""One update, the same on any mesh."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from ovwsod_jax.engine.mesh import AXIS, REPLICATED, SHARDED, layout
from ovwsod_jax.engine.method import Term
from ovwsod_jax.engine.optimizer import merge, norm
from ovwsod_jax.nets.weights import Params
from ovwsod_jax.ops.compiling import jit

# The `checkpoint_name` of choices that rounding could tip: a second pass reuses them.
DECIDED = "decided"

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


def over_images(function: Callable[[PyTree], PyTree], batch: PyTree, passes: int) -> PyTree:
    """`in_parts`, for a function of one image."""
    return in_parts(jax.vmap(function), batch, passes)


def in_parts(function: Callable[[PyTree], PyTree], batch: PyTree, passes: int) -> PyTree:
    """A result per image: `function(batch)`, in up to `passes` equal parts.

    The backward pass runs each part again, so only one part's activations are held at a time.
    Whatever joins images, as blocks and groups do, acts on the results and is unchanged.
    """
    if passes == 1:
        return function(batch)
    count = len(jax.tree.leaves(batch)[0])
    at_once = max(n for n in range(1, -(-count // passes) + 1) if count % n == 0)
    policy = jax.checkpoint_policies.save_only_these_names(DECIDED)
    parts = jax.tree.map(lambda x: x.reshape(-1, at_once, *x.shape[1:]), batch)
    results = lax.map(jax.checkpoint(function, policy=policy), parts)
    return jax.tree.map(lambda x: x.reshape(count, *x.shape[2:]), results)


def sharded_loss(
    loss: Loss, mesh: Mesh | AbstractMesh, specs: PyTree = REPLICATED
) -> Callable[..., tuple[Array, Metrics]]:
    """(params, batch, key) -> the total loss of a global batch, and what to log."""

    def whole(spec: PartitionSpec, part: PyTree) -> PyTree:
        # Each gradient is summed here, once. Left to JAX, that is at every use, inside loops too,
        # which is slow and makes XLA's CPU collectives collide.
        if AXIS in spec:
            return lax.all_gather(part, AXIS, axis=spec.index(AXIS), tiled=True)
        return lax.pcast(part, AXIS, to="varying")

    def total(params: Params, batch: PyTree, key: PRNGKeyArray) -> tuple[Array, Metrics]:
        terms, counters = loss(jax.tree.map(whole, specs, params), batch, key)
        values = {name: block_mean(term) for name, term in terms.items()}
        means = {name: lax.pmean(jnp.mean(each), AXIS) for name, each in counters.items()}
        return sum(values.values(), jnp.zeros(())), values | means

    # The loss is what is reduced. The gradient of a replicated parameter then comes out summed.
    in_specs = (specs, SHARDED, REPLICATED)
    return jax.shard_map(total, mesh=mesh, in_specs=in_specs, out_specs=REPLICATED)


def make_step(
    loss: Loss,
    optimizer: optax.GradientTransformation,
    mesh: Mesh | AbstractMesh,
    seed: int,
    fsdp: bool = False,
) -> jax.stages.Wrapped:
    """(state, frozen, batch, step) -> (state, metrics). The state passed in is donated."""

    def update(state: State, frozen: Params, batch: PyTree, step: int) -> tuple[State, Metrics]:
        key, shardings = jax.random.fold_in(jax.random.key(seed), step), layout(state, mesh, fsdp)
        specs = jax.tree.map(lambda each: each.spec, merge(shardings.params, layout(frozen, mesh)))
        total = sharded_loss(loss, mesh, specs)
        (value, metrics), grads = jax.value_and_grad(
            lambda params: total(merge(params, frozen), batch, key), has_aux=True
        )(state.params)
        updates, optimizer_state = optimizer.update(grads, state.optimizer, state.params)
        grad_norm = norm(jnp.stack([norm(grad) for grad in jax.tree.leaves(grads)]))
        state = State(optax.apply_updates(state.params, updates), optimizer_state)
        state = lax.with_sharding_constraint(state, shardings)
        return state, metrics | {"loss": value, "grad_norm": grad_norm}

    return jit(update, donate_argnums=0)
