"""Estimates of what a traced step costs each device."""

import collections
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jax.extend.mlir import ir
from jaxtyping import PyTree

# XLA fuses all else into its consumers, so only these are taken to write their results.
_WRITERS = ("dot_general", "conv_", "reduce_", "gather", "scatter", "sort", "top_k", "all_", "psum")
_LOOPS = ("scan", "while")
_RING_PASSES = {"stablehlo.all_reduce": 2, "stablehlo.all_gather": 1, "stablehlo.reduce_scatter": 1}


class Costs(NamedTuple):
    """FLOPs of products and convolutions, and the most bytes of intermediate results at once."""

    flops: float
    activations: int


def size(tree: PyTree) -> int:
    """In bytes."""
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def held(tree: PyTree) -> int:
    """The bytes on one device, of shapes that have a sharding."""
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def exchanged(lowered: jax.stages.Lowered, devices: int) -> int:
    """The bytes that one device sends in a program's collectives, if they go round a ring."""
    total = 0

    def count(operation: Any) -> ir.WalkResult:
        nonlocal total
        if passes := _RING_PASSES.get(operation.name):
            types = [value.type for value in (*operation.operands, *operation.results)]
            total += passes * max(math.prod(t.shape) * t.element_type.width for t in types) // 8
        return ir.WalkResult.ADVANCE

    module: Any = lowered.compiler_ir()
    module.operation.walk(count)
    return total * (devices - 1) // devices


def estimate(jaxpr: core.Jaxpr, on_cpu: bool = False) -> Costs:
    """A `while` loop counts once, and a choice as its last branch, unless a CPU has its own."""
    written: list[int] = []
    needed_until: list[int] = []
    events: list[tuple[list[int], int]] = []
    flops = 0.0

    def visit(jaxpr: core.Jaxpr, inputs: list[frozenset[int]]) -> list[frozenset[int]]:
        """Follows each value back to the written results that it is made from."""
        nonlocal flops
        sources = dict(zip(jaxpr.invars, inputs, strict=True))

        def of(variables: list[Any]) -> list[frozenset[int]]:
            return [
                frozenset() if isinstance(v, core.Literal) else sources.get(v, frozenset())
                for v in variables
            ]

        for equation in jaxpr.eqns:
            name, inner = equation.primitive.name, list(_inner(equation))
            if inner and name not in _LOOPS and not name.startswith(_WRITERS):
                taken = inner[0 if on_cpu and equation.params.get("branches_platforms") else -1]
                results = visit(
                    taken, of(equation.invars)[len(equation.invars) - len(taken.invars) :]
                )
            else:
                read = frozenset().union(*of(equation.invars))
                results = [read] * len(equation.outvars)
                if name in _LOOPS or name.startswith(_WRITERS):
                    body = (
                        estimate(max(inner, key=lambda j: len(j.eqns)), on_cpu)
                        if name in _LOOPS
                        else Costs(_flops(equation), 0)
                    )
                    flops += body.flops * equation.params.get("length", 1)
                    for source in read:
                        needed_until[source] = len(events)
                    new = list(range(len(written), len(written) + len(results)))
                    written.extend(size(v.aval) for v in equation.outvars)
                    needed_until.extend([len(events)] * len(new))
                    events.append((new, body.activations))
                    results = [frozenset([each]) for each in new]
            sources.update(zip(equation.outvars, results, strict=True))
        return of(jaxpr.outvars)

    for source in frozenset().union(*visit(jaxpr, [frozenset()] * len(jaxpr.invars))):
        needed_until[source] = len(events)
    freed: collections.Counter[int] = collections.Counter()
    for count, last in zip(written, needed_until, strict=True):
        freed[last] += count
    live = most = 0
    for time, (new, within) in enumerate(events):
        live += sum(written[each] for each in new)
        most, live = max(most, live + within), live - freed[time]
    return Costs(flops, most)


def _inner(equation: core.JaxprEqn) -> Iterator[core.Jaxpr]:
    values = jax.tree.leaves(list(equation.params.values()))
    return (value for value in values if isinstance(value, core.Jaxpr))


def _flops(equation: Any) -> float:
    name, numbers = equation.primitive.name, equation.params.get("dimension_numbers")
    if name not in ("dot_general", "conv_general_dilated"):
        return 0
    first, second, result = (v.aval.shape for v in (*equation.invars, *equation.outvars))
    if name == "dot_general":
        return 2 * math.prod(result) * math.prod(first[axis] for axis in numbers[0][0])
    taps = (
        math.prod(second) / second[numbers.rhs_spec[0]] / math.prod(equation.params["lhs_dilation"])
    )
    return 2 * math.prod(result) * taps
