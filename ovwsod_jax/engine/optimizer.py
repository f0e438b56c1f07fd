"""The optimiser and its schedule, from `config.optimizer`."""

import jax
import jax.numpy as jnp
import optax
from flax import traverse_util
from jaxtyping import Array, PyTree
from ml_collections import ConfigDict

from ovwsod_jax.nets.weights import Params


def schedule(config: ConfigDict, steps: int) -> optax.Schedule:
    """The rate of the weights at a step counted from 0. Its lengths are shares of `steps`."""
    warmup = round(config.warmup * steps)
    if config.schedule == "cosine":
        decay = optax.cosine_decay_schedule(config.rate, steps)
    else:
        drops = {round(share * steps): 0.1 for share in config.drops}
        decay = optax.piecewise_constant_schedule(config.rate, drops)
    ramp = optax.linear_schedule(config.warmup_factor * config.rate, decay(warmup), warmup or 1)
    return lambda step: jnp.where(step < warmup, ramp(step), decay(step))


def create(config: ConfigDict, steps: int) -> optax.GradientTransformation:
    decay = optax.add_decayed_weights(config.weight_decay, lambda p: _biases(p, False))
    if config.name == "sgd":
        direction = [decay, optax.trace(config.momentum)]
    else:
        direction = [optax.scale_by_adam(config.momentum, eps=config.epsilon), decay]
    return optax.chain(
        _clip_each_tensor(config.clip_norm) if config.clip_norm else optax.identity(),
        *direction,
        optax.masked(optax.scale(config.bias_rate_factor), lambda p: _biases(p, True)),
        optax.scale_by_learning_rate(schedule(config, steps)),
    )


def norm(tensor: Array) -> Array:
    return jnp.sqrt(jnp.sum(jnp.square(tensor)))


def _clip_each_tensor(limit: float) -> optax.GradientTransformation:
    return optax.stateless_with_tree_map(lambda g, _: g * jnp.minimum(1, limit / (norm(g) + 1e-6)))


def _biases(params: PyTree, value: bool) -> PyTree:
    return jax.tree.map_with_path(lambda path, _: (path[-1].key == "bias") == value, params)


def split(params: Params, frozen: tuple[str, ...]) -> tuple[Params, Params]:
    """The (trained, frozen) parameters. `frozen` holds the starts of paths like "backbone/vgg1"."""
    flat = traverse_util.flatten_dict(params, sep="/")
    trained, fixed = (
        {path: value for path, value in flat.items() if path.startswith(frozen) == is_frozen}
        for is_frozen in (False, True)
    )
    return traverse_util.unflatten_dict(trained, "/"), traverse_util.unflatten_dict(fixed, "/")


def merge(trained: Params, frozen: Params) -> Params:
    flat = traverse_util.flatten_dict(trained) | traverse_util.flatten_dict(frozen)
    return traverse_util.unflatten_dict(flat)
