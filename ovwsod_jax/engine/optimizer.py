"""The optimiser and its schedule, from `config.optimizer`."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import optax
from flax import traverse_util
from jaxtyping import Array, PyTree
from ml_collections import ConfigDict

from ovwsod_jax.engine.method import Stage
from ovwsod_jax.nets.weights import CONSTANTS, Params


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


def create(
    config: ConfigDict, steps: int, rate_factors: Mapping[str, float] | None = None
) -> optax.GradientTransformation:
    """Checkpoints name the state by its place in this chain, so new parts must not shift it."""
    clip = _clip_each_tensor(config.clip_norm) if config.clip_norm else optax.identity()
    if config.clip_value:
        clip = optax.chain(optax.clip(config.clip_value), clip)
    decayed = None if config.decay_biases else lambda p: _biases(p, False)
    decay = optax.add_decayed_weights(config.weight_decay, decayed)
    if config.name == "sgd":
        direction = [decay, optax.trace(config.momentum)]
    else:
        direction = [optax.scale_by_adam(config.momentum, eps=config.epsilon), decay]
    return optax.chain(
        clip,
        *direction,
        optax.masked(optax.scale(config.bias_rate_factor), lambda p: _biases(p, True)),
        optax.scale_by_learning_rate(schedule(config, steps)),
        *(_scale_below(prefix, factor) for prefix, factor in (rate_factors or {}).items()),
    )


def for_stage(
    config: ConfigDict, stage: Stage
) -> tuple[optax.GradientTransformation, optax.Schedule]:
    config = ConfigDict(config.to_dict() | dict(stage.optimizer))
    return create(config, stage.steps, stage.rate_factors), schedule(config, stage.steps)


def norm(tensor: Array) -> Array:
    return jnp.sqrt(jnp.sum(jnp.square(tensor)))


def _clip_each_tensor(limit: float) -> optax.GradientTransformation:
    return optax.stateless_with_tree_map(lambda g, _: g * jnp.minimum(1, limit / (norm(g) + 1e-6)))


def _scale_below(prefix: str, factor: float) -> optax.GradientTransformation:
    def below(path: tuple, _: Array) -> bool:
        return "/".join(path).startswith(prefix)

    return optax.masked(optax.scale(factor), lambda p: traverse_util.path_aware_map(below, p))


def _biases(params: PyTree, value: bool) -> PyTree:
    return jax.tree.map_with_path(lambda path, _: (path[-1].key == "bias") == value, params)


def split(params: Params, frozen: tuple[str, ...]) -> tuple[Params, Params]:
    """The (trained, frozen) parameters. `frozen` holds the starts of paths like "backbone/vgg1"."""
    flat, frozen = traverse_util.flatten_dict(params, sep="/"), (*frozen, f"{CONSTANTS}/")
    trained, fixed = (
        {path: value for path, value in flat.items() if path.startswith(frozen) == is_frozen}
        for is_frozen in (False, True)
    )
    return traverse_util.unflatten_dict(trained, "/"), traverse_util.unflatten_dict(fixed, "/")


def merge(trained: Params, frozen: Params) -> Params:
    flat = traverse_util.flatten_dict(trained) | traverse_util.flatten_dict(frozen)
    return traverse_util.unflatten_dict(flat)
