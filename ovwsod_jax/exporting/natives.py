"""ONNX's own operators in place of our operations, wherever they give the same result."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int
from onnx import TensorProto

from ovwsod_jax.exporting.nodes import Op, node, nodes
from ovwsod_jax.nets import transformer
from ovwsod_jax.ops import convolutions, nms, padding, roi_align, roi_pool
from ovwsod_jax.ops.swapping import swapped

_BOXES_AT_ONCE = 40


@contextlib.contextmanager
def in_place(padded: bool) -> Iterator[None]:
    """Unless maps are `padded`, the masks that would hide their padding are left out."""
    swaps: dict[Callable, Callable] = {
        roi_align.roi_align: _roi_align,
        roi_pool.roi_pool: _roi_pool,
        nms.nms: lambda *inputs: _nms(*(x[:, None] for x in inputs[:3]), *inputs[3:]),
        nms.nms_by_class: _nms,
        nms.best: _best,
        convolutions.convolve: lax.conv_general_dilated,
        convolutions.max_pool: _max_pool,
        convolutions.pointwise: _pointwise,
        transformer.attend: transformer.attend_at_once,
        transformer.gelu: lambda x: node("Gelu", x),
    }
    if not padded:
        swaps |= {padding.zero_outside: lambda x, _: x, transformer.attend: _attend}
    with swapped(swaps), nn.intercept_methods(_layer_norm):
        yield


def _roi_align(
    features: Array, boxes: Array, *, stride: int, size: Array, bins: int = 7, step: int = 1
) -> Array:
    if step > 1 or (bins == 1 and isinstance(boxes.shape[0], int)):
        # RoiAlign cannot skip bins, and is slow to average a whole box.
        options = dict(stride=stride, size=size, bins=bins, step=step, chunk=_BOXES_AT_ONCE)
        return inspect.unwrap(roi_align.roi_align)(features, boxes, **options)

    def emit(op: Op, features: Any, boxes: Any, size: Any) -> Any:
        zero = np.zeros(1, np.int64)
        images = op("Expand", zero, op("Shape", boxes, end=1))
        sides = dict(output_height=bins, output_width=bins)
        return op("RoiAlign", _cropped(op, features, size), boxes, images, **sides)

    # A hair smaller, so that a bin of exactly two cells takes two samples however it is rounded.
    cells = boxes / stride
    inwards = jnp.minimum((cells[:, 2:] - cells[:, :2]) / 4, roi_align.SLACK * bins / 2)
    return _pooled(emit, features, cells + jnp.hstack([inwards, -inwards]), size, bins)


def _roi_pool(features: Array, boxes: Array, *, stride: int, size: Array, bins: int = 7) -> Array:
    def emit(op: Op, features: Any, boxes: Any, size: Any) -> Any:
        options = dict(pooled_shape=[bins, bins], spatial_scale=1 / stride)
        return op(
            "MaxRoiPool", _cropped(op, features, size), op("Pad", boxes, [0, 1, 0, 0]), **options
        )

    return _pooled(emit, features, boxes, size, bins)


def _pooled(emit: Op, features: Array, boxes: Array, size: Array, bins: int) -> Array:
    planes = features.astype(jnp.float32).transpose(2, 0, 1)[None]
    pooled = nodes(emit, planes, boxes, size, shape=(boxes.shape[0], features.shape[2], bins, bins))
    return pooled.transpose(0, 2, 3, 1).astype(features.dtype)


def _cropped(op: Op, planes: Any, size: Any) -> Any:
    return op(
        "Slice", planes, [0, 0], op("Max", op("Cast", size, to=TensorProto.INT64), [1]), [2, 3]
    )


def _nms(
    boxes: Float[Array, "R C 4"],
    scores: Float[Array, "R C"],
    valid: Bool[Array, "R C"],
    threshold: float,
    limit: int,
) -> tuple[Array, Array]:
    above = np.float32(threshold)
    above = np.nextafter(above, np.float32(0)) if nms.is_inclusive(threshold) else above

    def emit(op: Op, boxes: Any, scores: Any) -> Any:
        """The scores of the boxes that are kept, with each class as an image of its own."""
        kept = op("NonMaxSuppression", boxes, scores, [limit], above, np.float32(-3e38))
        none = op("Expand", np.float32(-np.inf), op("Shape", scores))
        return op("ScatterND", none, kept, op("GatherND", scores, kept))

    inputs = boxes.swapaxes(0, 1), jnp.where(valid, scores, -jnp.inf).T[:, None]
    top, index = _best(nodes(emit, *inputs, shape=inputs[1].shape)[:, 0].T.ravel(), limit)
    return index, top > -jnp.inf


def _best(scores: Float[Array, " N"], limit: int) -> tuple[Array, Int[Array, " K"]]:
    """Always `limit` of them. Those beyond N score minus infinity."""

    def emit(op: Op, scores: Any) -> Any:
        filled = op("Pad", scores, [0, limit], np.float32(-np.inf))
        return op("Cast", op("TopK", filled, [limit], outputs=2)[1], to=TensorProto.INT32)

    index, count = nodes(emit, scores, shape=(limit,), dtype=np.int32), scores.shape[0]
    within = jnp.where(index < count, index, 0)
    return jnp.where(index < count, scores[within], -jnp.inf), within


def _pointwise(x: Array, kernel: Array) -> Array:
    if x.ndim > 3:
        return x @ kernel
    axes = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x[None], kernel[None, None], (1, 1), "VALID", None, None, axes)[
        0
    ]


def _max_pool(x: Array, side: int, stride: int, pad: int = 0) -> Array:
    sides = [(length + 2 * pad - side) // stride + 1 for length in x.shape[:2]]
    options: Any = dict(kernel_shape=[side] * 2, strides=[stride] * 2, pads=[pad] * 4)
    pooled = node(
        "MaxPool", x[None].transpose(0, 3, 1, 2), shape=(1, x.shape[2], *sides), **options
    )
    return pooled.transpose(0, 2, 3, 1).squeeze(0)


def _attend(q: Array, k: Array, v: Array, _: Array) -> Array:
    logits = (q * q.shape[2] ** -0.5).transpose(1, 0, 2) @ k.transpose(1, 2, 0)
    return (node("Softmax", logits) @ v.transpose(1, 0, 2)).transpose(1, 0, 2)


def _layer_norm(call: Callable, arguments: tuple, options: dict, context: Any) -> Any:
    layer = context.module
    if not (isinstance(layer, nn.LayerNorm) and context.method_name == "__call__"):
        return call(*arguments, **options)
    weights: Any = (layer.get_variable("params", name) for name in ("scale", "bias"))
    x = arguments[0].astype(jnp.float32)
    return node("LayerNormalization", x, *weights, epsilon=layer.epsilon).astype(
        layer.dtype or x.dtype
    )
