"""The whole ONNX model: a prelude that resizes and pads, the traced detector, and a way back."""

import json
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnx
from jax2onnx import to_onnx
from jaxtyping import Array

from ovwsod_jax.engine.method import Servable
from ovwsod_jax.exporting import natives
from ovwsod_jax.exporting.flattening import replay

# onnxruntime has no RoiAlign or MaxRoiPool at later ones.
_OPSET = 21
_LARGE = 100_000
_FOUND = ("found_boxes", "found_scores", "found_labels", "found_valid", "found_masks")

# `scaled_size` and `resize`, in float64 like those, and then the padding.
_PRELUDE = """
    shape = Shape<end=2>(image)
    sides = Cast<to=11>(shape)
    shorter = ReduceMin(sides)
    scale = Div(short_side, shorter)
    stretched = Mul(sides, scale)
    is_shorter = Equal(sides, shorter)
    scaled = Where(is_shorter, short_side, stretched)
    longer = ReduceMax(scaled)
    room = Div(long_side, longer)
    shrink = Min(room, one)
    fitted = Mul(scaled, shrink)
    steps = Div(fitted, multiple)
    raised = Add(steps, half)
    whole = Floor(raised)
    some = Max(whole, one)
    new_sides = Mul(some, multiple)
    new_shape = Cast<to=7>(new_sides)
    size = Cast<to=6>(new_sides)
    batch = Unsqueeze(image, first)
    resized = Resize<mode="linear", antialias=1, exclude_outside=1, axes=[1, 2]>(
        batch, "", "", new_shape)
    spans = Div(new_sides, unit)
    covered = Ceil(spans)
    enough = Max(covered, least)
    units = Cast<to=7>(enough)
    canvas = Mul(units, unit_side)
    margins = Sub(canvas, new_shape)
    pads = Concat<axis=0>(no_margins, margins)
    padded = Pad(resized, pads, "", planes)
    rows, columns = Split<num_outputs=2>(units)
    tiling = Concat<axis=0>(rows, unit_side, columns, unit_side, three)
    tiles = Reshape(padded, tiling)
    corners = Gather(sides, xyxy)
    new_corners = Gather(new_sides, xyxy)
"""
# `scale_proposals`. One empty box stands in if there are none.
_PROPOSALS = """
    precise = Cast<to=11>(proposals)
    growth = Div(new_corners, corners)
    grown = Mul(precise, growth)
    truncated = Floor(grown)
    inside = Min(truncated, new_corners)
    positive = Max(inside, nought)
    starts, ends = Split<axis=1, num_outputs=2>(positive)
    lengths = Sub(ends, starts)
    thinnest = ReduceMin<keepdims=0>(lengths, second)
    has_area = Greater(thinnest, nought)
    usable = Compress<axis=0>(positive, has_area)
    and_empty = Concat<axis=0>(usable, empty_box)
    usable_count = Shape<end=1>(usable)
    capped = Min(usable_count, limit)
    taken = Max(capped, second)
    chosen = Slice(and_empty, first, taken)
    extra = Cast<to=1>(chosen)
"""
# `Found.of`.
_POSTLUDE = """
    back = Div(corners, new_corners)
    back32 = Cast<to=1>(back)
    corners32 = Cast<to=1>(corners)
    moved = Mul(found_boxes, back32)
    clipped = Min(moved, corners32)
    firsts, lasts = Split<axis=1, num_outputs=2>(clipped)
    apart = Greater(lasts, firsts)
    wide = Gather<axis=1>(apart, left)
    tall = Gather<axis=1>(apart, right)
    filled = And(wide, tall)
    kept = And(filled, found_valid)
    boxes = Compress<axis=0>(clipped, kept)
    scores = Compress<axis=0>(found_scores, kept)
    kept_labels = Compress<axis=0>(found_labels, kept)
    labels = Cast<to=7>(kept_labels)
"""


def build(servable: Servable, classes: Sequence[str]) -> onnx.ModelProto:
    model = _traced(servable)
    graph, search, table = model.graph, servable.search, servable.embeddings
    inputs, outputs = ["uint8[height, width, 3] image"], ["float[count, 4] boxes"]
    outputs += ["float[count] scores", "int64[count] labels"]
    before, after = _PRELUDE, _POSTLUDE
    if search:
        inputs, before = [*inputs, "float[N, 4] proposals"], before + _PROPOSALS
    elif table is not None:
        inputs.append(f"float[classes, {table.shape[1]}] embeddings")
        before += "extra = LpNormalization<axis=1>(embeddings)"
    if len(graph.output) == len(_FOUND):
        outputs.append("float[count, 28, 28] masks")
        after += "masks = Compress<axis=0>(found_masks, kept)"
    signature = f"detector ({', '.join(inputs)}) => ({', '.join(outputs)})"
    prelude, postlude = (onnx.parser.parse_graph(f"{signature} {{{x}}}") for x in (before, after))

    steps = [*prelude.node, *graph.node, *postlude.node]
    used = {name for step in steps for name in step.input}
    for field, items in {"node": steps, "input": prelude.input, "output": prelude.output}.items():
        items = [type(item).FromString(item.SerializeToString()) for item in items]
        graph.ClearField(field)
        getattr(graph, field).extend(items)
    graph.ClearField("value_info")
    for unused in [tensor for tensor in graph.initializer if tensor.name not in used]:
        graph.initializer.remove(unused)
    for name, value in _constants(servable).items():
        if name in used:
            graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    metadata = {"labels": list(classes)} | ({"search": dict(search)} if search else {})
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    return model


def quantised(model: onnx.ModelProto) -> onnx.ModelProto:
    """Large dense layers in 8 bits, with the range of their inputs measured as they run."""
    from onnxruntime import quantization

    sizes = {tensor.name: math.prod(tensor.dims) for tensor in model.graph.initializer}
    dense = [step for step in model.graph.node if step.op_type == "MatMul"]
    with tempfile.TemporaryDirectory() as folder:
        quantization.quantize_dynamic(
            model,
            file := Path(folder) / "int8.onnx",
            ["MatMul"],
            per_channel=True,
            reduce_range=True,  # Sums of full-range products overflow on processors without VNNI.
            nodes_to_quantize=[s.name for s in dense if sizes.get(s.input[1], 0) >= _LARGE],
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        )
        return onnx.load(file)


def _traced(servable: Servable) -> onnx.ModelProto:
    """It takes the image as tiles, so that their numbers are sides of an input."""
    unit, least = servable.unit, servable.least
    rows, columns, count = jax.export.symbolic_shape(
        "rows, columns, n", constraints=[f"rows >= {least}", f"columns >= {least}"]
    )
    if servable.canvas:
        rows = columns = servable.canvas // unit
    shapes: dict[str, Any] = {
        "tiles": jax.ShapeDtypeStruct((rows, unit, columns, unit, 3), np.uint8),
        "size": jax.ShapeDtypeStruct((2,), np.int32),
    }
    if servable.search or servable.embeddings is not None:
        width = 4 if servable.embeddings is None else servable.embeddings.shape[1]
        shapes["extra"] = jax.ShapeDtypeStruct((count, width), np.float32)

    def detect(tiles: Array, *rest: Array) -> list[Array]:
        return jax.tree.leaves(
            servable.detect(tiles.reshape(rows * unit, columns * unit, 3), *rest)
        )

    with natives.in_place(padded=bool(servable.canvas)):
        program = jax.make_jaxpr(detect)(*shapes.values())
    return to_onnx(
        lambda *inputs: replay(program, *inputs),
        list(shapes.values()),
        opset=_OPSET,
        model_name="detector",
        input_names=list(shapes),
        output_names=_FOUND[: len(program.out_avals)],
    )


def _constants(servable: Servable) -> dict[str, np.ndarray]:
    (short_side, long_side), unit = servable.sides, servable.unit
    numbers = dict(short_side=short_side, long_side=long_side, multiple=servable.multiple)
    numbers |= dict(unit=unit, least=servable.canvas // unit or servable.least, one=1, nought=0)
    lists = dict(first=[0], second=[1], three=[3], no_margins=[0, 0], planes=[1, 2])
    lists |= dict(xyxy=[1, 0, 1, 0], unit_side=[unit], limit=[servable.limit])
    return (
        {name: np.array(value, np.float64) for name, value in numbers.items()}
        | {name: np.array(value, np.int64) for name, value in lists.items()}
        | {
            "half": np.array(0.5),
            "empty_box": np.zeros((1, 4)),
            "left": np.array(0),
            "right": np.array(1),
        }
        | ({} if servable.embeddings is None else {"embeddings": np.asarray(servable.embeddings)})
    )
