"""A JAX primitive that stands for ONNX nodes of our own choosing."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import onnx_ir as ir
from jax.extend import core
from jax.typing import DTypeLike
from jax2onnx.plugins.plugin_system import PrimitiveLeafPlugin, register_native_primitive
from jaxtyping import Array

# (operator, *inputs, **attributes) -> its result. An input may be an array or a list of integers.
Op = Callable[..., Any]

_primitive = core.Primitive("onnx_nodes")
_primitive.def_abstract_eval(lambda *_, emit, shape, dtype: jax.core.ShapedArray(shape, dtype))


def nodes(emit: Op, *inputs: Any, shape: Sequence[Any], dtype: DTypeLike | None = None) -> Array:
    """The result of `emit(op, *inputs)`, which by default has the type of the first input."""
    kind = np.dtype(inputs[0].dtype if dtype is None else dtype)
    return _primitive.bind(*inputs, emit=emit, shape=tuple(shape), dtype=kind)


def node(
    operator: str, *inputs: Any, shape: Sequence[Any] | None = None, **attributes: Any
) -> Array:
    """One operator, whose result by default has the shape of its first input."""
    shape = inputs[0].shape if shape is None else shape
    return nodes(lambda op, *values: op(operator, *values, **attributes), *inputs, shape=shape)


@register_native_primitive(jaxpr_primitive=_primitive.name)
class _Plugin(PrimitiveLeafPlugin):
    def lower(self, ctx: Any, eqn: Any) -> None:
        def op(operator: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
            values = [
                each
                if isinstance(each, ir.Value)
                else ctx.builder.add_initializer_from_array(ctx.fresh_name("c"), np.asarray(each))
                for each in inputs
            ]
            results = [ir.Value(name=ctx.fresh_name(operator)) for _ in range(outputs)]
            ctx.builder.add_node_obj(ir.node(operator, values, attributes, outputs=results))
            return results[0] if outputs == 1 else results

        result = eqn.params["emit"](op, *map(ctx.require_value_for_var, eqn.invars))
        out = ctx.allocate_value_for_var(eqn.outvars[0], name_hint=ctx.fresh_name("native"))
        ctx.bind_value_for_var(eqn.outvars[0], ctx.builder.op("Identity", [result], {}, output=out))
