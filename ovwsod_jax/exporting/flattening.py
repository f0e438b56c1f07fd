"""Replays a traced function as bare primitives, which is the form that jax2onnx reads best.

It patches JAX and Flax while it traces, and our models do not run under those patches. So they are
traced first. In the replay, calls are inlined, stacked layers are unrolled, and whatever does not
depend on the image is computed, so that each weight reaches the file as the operator needs it.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend import core

from ovwsod_jax.exporting.nodes import node
from ovwsod_jax.exporting.rules import RULES

_CALLS = ("jit", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")
_UNCHANGED = ("optimization_barrier", "name", "stop_gradient", "copy", "device_put")
# A constant that is far larger than what it is made from is left for the runtime to make.
_SMALL = 1 << 14


class _First(NamedTuple):
    """The one map of a batch, not yet taken out.

    onnxruntime keeps its own layout from one convolution to the next only if the batch stays whole.
    """

    batch: Any


def replay(program: core.Jaxpr, *inputs: Any) -> list[Any]:
    return list(map(_taken, _replay(program, *inputs)))


def _taken(value: Any) -> Any:
    return lax.squeeze(value.batch, [0]) if isinstance(value, _First) else value


def _replay(jaxpr: core.Jaxpr, *inputs: Any) -> list[Any]:
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*jaxpr.consts, *inputs], strict=True))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [
            np.asarray(v.val, v.aval.dtype) if hasattr(v, "val") else values[v] for v in variables
        ]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, _apply(equation, read(equation.invars)), strict=True))
    return read(jaxpr.outvars)


def _apply(equation: core.JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
    primitive, options = equation.primitive, equation.params
    if primitive.name in _CALLS:
        return _replay(options.get("jaxpr") or options["call_jaxpr"], *inputs)
    if primitive.name in _UNCHANGED:
        return inputs
    if (kept := _in_batch(equation, *inputs)) is not None:
        return [kept]
    inputs = list(map(_taken, inputs))
    if primitive.name == "scan":
        return _unrolled(inputs, **options)
    if primitive.name == "platform_index":
        return [np.int32([names and "cpu" in names for names in options["platforms"]].index(True))]
    if primitive.name == "cond":
        return replay(options["branches"][int(inputs[0])], *inputs[1:])
    if _is_constant(equation, inputs):
        with jax.core.eval_context():
            results = jax.device_get(primitive.bind(*inputs, **options))
    else:
        results = RULES.get(primitive.name, lambda *_: None)(equation, *inputs)
        results = primitive.bind(*inputs, **options) if results is None else results
    return results if primitive.multiple_results else [results]


def _in_batch(equation: Any, x: Any = None, *rest: Any) -> Any:
    """The result of leaving a batch of one, of entering it again, or of a ReLU in between."""
    name, shape = equation.primitive.name, equation.outvars[0].aval.shape
    if not isinstance(x, _First):
        leaves = name in ("reshape", "squeeze") and len(shape) == 3
        return (
            _First(x)
            if leaves and isinstance(x, jax.core.Tracer) and x.shape == (1, *shape)
            else None
        )
    if name in ("reshape", "broadcast_in_dim") and shape == x.batch.shape:
        return x.batch
    if name == "max" and isinstance(rest[0], np.ndarray) and not rest[0].any():
        return _First(node("Relu", x.batch))
    return None


def _is_constant(equation: Any, inputs: list[Any]) -> bool:
    sizes = [math.prod(v.aval.shape) for v in equation.outvars]
    return (
        equation.primitive.name not in ("dim_as_value", "onnx_nodes")
        and not any(isinstance(x, jax.core.Tracer) for x in inputs)
        and all(isinstance(size, int) for size in sizes)
        and sum(sizes) <= max(_SMALL, 2 * sum(np.size(x) for x in inputs))
    )


def _unrolled(inputs: list[Any], jaxpr: core.Jaxpr, length: int, ft_in: Any, **_: Any) -> list[Any]:
    shared, carry, stacked = map(list, ft_in.update(inputs).unpack())
    rows = []
    for i in range(length):
        own = [
            lax.index_in_dim(x, i, keepdims=False)
            if isinstance(x, jax.core.Tracer)
            else np.asarray(x)[i]
            for x in stacked
        ]
        results = replay(jaxpr, *shared, *carry, *own)
        carry = results[: len(carry)]
        rows.append([lax.expand_dims(x, [0]) for x in results[len(carry) :]])
    return [*carry, *(lax.concatenate(each, 0) for each in zip(*rows, strict=True))]
