"""Matching boxes to targets by IoU."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ovwsod_jax.ops.boxes import Overlap, overlap


def match(
    boxes: Float[Array, "R 4"], targets: Float[Array, "G 4"], valid: Bool[Array, " G"]
) -> tuple[Int[Array, " R"], Overlap]:
    """Each box's valid target of highest IoU (the first among equals), and that overlap.

    With no valid target, every box gets index 0 and an IoU of 0.
    """
    targets = jnp.where(valid[:, None], targets, 0)
    iou = overlap(boxes[:, None], targets[None]).iou()
    index = jnp.argmax(jnp.where(valid, iou, -1), axis=1)
    return index, overlap(boxes, targets[index])
