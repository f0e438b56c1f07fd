"""Primitives that jax2onnx refuses, or makes slow, when sides are not known yet.

A rule takes the equation and its inputs, and gives the result, or None to leave it to jax2onnx.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import export, lax
from jaxtyping import Array
from onnx import TensorProto

from ovwsod_jax.exporting.nodes import Op, node, nodes


def _with_numbers(
    operator: str, equation: Any, x: Array, *lists: Sequence[Any], then: Any = ()
) -> Array:
    """An operator whose inputs are `x`, some lists of sides, and `then` some arrays."""

    def vector(sides: Sequence[Any]) -> Any:
        if not any(map(export.is_symbolic_dim, sides)):
            return np.array(sides, np.int32)
        return lax.concatenate(
            [lax.expand_dims(lax.convert_element_type(side, np.int32), [0]) for side in sides], 0
        )

    def emit(op: Op, x: Any, *rest: Any) -> Any:
        numbers = (op("Cast", each, to=TensorProto.INT64) for each in rest[: len(lists)])
        return op(operator, x, *numbers, *rest[len(lists) :])

    return nodes(emit, x, *map(vector, lists), *then, shape=equation.outvars[0].aval.shape)


def _pad(equation: Any, x: Array, value: Array) -> Array:
    before, after, _ = zip(*equation.params["padding_config"], strict=True)
    return _with_numbers("Pad", equation, x, before + after, then=[value])


def _slice(equation: Any, x: Array) -> Array:
    starts, ends, steps = (
        equation.params[n] for n in ("start_indices", "limit_indices", "strides")
    )
    return _with_numbers("Slice", equation, x, starts, ends, range(x.ndim), steps or [1] * x.ndim)


def _broadcast(equation: Any, x: Array) -> Array:
    """New axes of one are told apart, since onnxruntime can move transpositions through those."""
    shape, old = equation.params["shape"], equation.params["broadcast_dimensions"]
    if new := [axis for axis in range(len(shape)) if axis not in old]:
        raised = [1 if axis in new else x.shape[old.index(axis)] for axis in range(len(shape))]
        x = nodes(lambda op, x: op("Unsqueeze", x, new), x, shape=raised)
    return x if x.shape == shape else _with_numbers("Expand", equation, x, shape)


def _product(equation: Any, x: Array, y: Array) -> Array | None:
    """`tensordot` as one MatMul, which onnxruntime runs fastest and can quantise."""
    (ours, theirs), (batch, _) = equation.params["dimension_numbers"]
    out, count = equation.outvars[0].aval, len(ours)
    is_plain = (tuple(ours), tuple(theirs)) == (
        tuple(range(x.ndim - count, x.ndim)),
        tuple(range(count)),
    )
    if batch or not is_plain or {x.dtype, y.dtype} != {out.dtype}:
        return None
    inner = math.prod(y.shape[:count])
    x = lax.reshape(x, (math.prod(x.shape[:-count]), inner))
    y = lax.reshape(y, (inner, math.prod(y.shape[count:])))
    return lax.reshape(node("MatMul", x, y, shape=(x.shape[0], y.shape[1])), out.shape)


RULES: dict[str, Callable[..., Array | None]] = {
    "dot_general": _product,
    "pad": _pad,
    "slice": _slice,
    "broadcast_in_dim": _broadcast,
}
