"""Filling in the parameters that pretrained weights do not give."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import traverse_util
from jaxtyping import PRNGKeyArray, PyTree

from ovwsod_jax.errors import UserError
from ovwsod_jax.nets.weights import CONSTANTS, Params

# A module's `init`, with its inputs given.
Init = Callable[[PRNGKeyArray], Mapping[str, Any]]


def shapes(init: Init) -> Params:
    return jax.eval_shape(lambda key: _merged(init(key)), jax.random.key(0))


def shapes_of(tree: PyTree, *leading: int) -> PyTree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((*leading, *x.shape), x.dtype), tree)


def complete(given: Params, init: Init, key: PRNGKeyArray, source: str) -> Params:
    """`given`, which came from `source`, and random values for the rest."""
    flat, wanted = (traverse_util.flatten_dict(tree, sep="/") for tree in (given, shapes(init)))
    for path, like in wanted.items():
        if path in flat and flat[path].shape != like.shape:
            both = f"{flat[path].shape}, not {like.shape}"
            raise UserError(f"{source} does not fit this config: {path} has the shape {both}")

    @jax.jit
    def draw(key: PRNGKeyArray) -> Params:
        drawn = traverse_util.flatten_dict(_merged(init(key)), sep="/")
        return {path: x for path, x in drawn.items() if path not in flat}

    return traverse_util.unflatten_dict(flat | draw(key), "/")


def _merged(variables: Mapping[str, Any]) -> Params:
    return {**variables["params"], CONSTANTS: variables.get(CONSTANTS, {})}
