"""The DANCE losses of one image, each as a sum and the count that normalises it."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ovwsod_jax.dance.heads import BOX_WEIGHTS, Logits, stage_scores
from ovwsod_jax.dance.labels import IGNORED, Labels, PseudoBoxes, assign
from ovwsod_jax.ops.boxes import encode

Ratio = tuple[Float[Array, ""], Float[Array, ""]]

_EPSILON = 1e-6
_UNIT_BOX = (0.0, 0.0, 1.0, 1.0)


def image_losses(
    logits: Logits,
    boxes: Float[Array, "R 4"],
    valid: Bool[Array, " R"],
    tags: Bool[Array, " C"],
    pseudo: Mapping[int, PseudoBoxes],
    *,
    ignore_below: float = 0.1,
    weighted: bool = True,
    ncs: bool = True,
    regress_from: float = 0.5,
) -> dict[str, Ratio]:
    """Every term, under the authors' names. The defaults are the paper's.

    Args:
      pseudo: What teaches each stage.
      ignore_below: A proposal with a lower IoU with every pseudo box is not called background.
      weighted: Whether a refinement stage trusts a pseudo box by its teacher's score.
      ncs: Whether those ignored proposals learn that absent classes are absent.
      regress_from: A proposal with at least this IoU learns to move onto its pseudo box.
    """
    boxes = jnp.where(valid[:, None], boxes, jnp.array(_UNIT_BOX))
    present, scores = jnp.append(tags, True), stage_scores(logits, 0, valid)
    losses = {"loss_img_cls": _tag_loss(scores, present[: scores.shape[1]])}
    for stage, teacher in pseudo.items():
        labels = assign(boxes, teacher, len(tags), ignore_below)
        if not weighted:
            labels = labels._replace(weights=jnp.ones(len(boxes)))
        suffix = f"_r{stage}" if stage else ""
        log_p = jax.nn.log_softmax(logits.classes[stage], axis=1)
        losses[f"loss_cls{suffix}"] = _class_loss(log_p, labels, valid)
        if ncs:
            losses[f"loss_cls_ignore{suffix}"] = _absence_loss(log_p, labels, valid, ~present)
        if stage in logits.deltas:
            near = assign(boxes, teacher, len(tags), 0, regress_from).classes
            chosen = valid[:, None] & (near[:, None] == jnp.arange(len(tags)))
            total = _box_loss(logits.deltas[stage], boxes, labels, chosen)
            losses[f"loss_box_reg{suffix}"] = total, valid.sum(dtype=jnp.float32)
    return losses


def _tag_loss(scores: Float[Array, "R K"], present: Bool[Array, " K"]) -> Ratio:
    p = _clip(scores.sum(axis=0))
    return -jnp.where(present, jnp.log(p), jnp.log1p(-p)).sum(), jnp.float32(len(present))


def _class_loss(log_p: Float[Array, "R C+1"], labels: Labels, valid: Bool[Array, " R"]) -> Ratio:
    chosen = valid[:, None] & (labels.classes[:, None] == jnp.arange(log_p.shape[1]))
    return _masked_sum(-labels.weights[:, None] * log_p, chosen)


def _absence_loss(
    log_p: Float[Array, "R C+1"],
    labels: Labels,
    valid: Bool[Array, " R"],
    absent: Bool[Array, " C+1"],
) -> Ratio:
    """Negative certainty supervision: whatever an ignored proposal shows, it is no absent class."""
    chosen = (valid & (labels.classes == IGNORED))[:, None] & absent
    return _masked_sum(-labels.weights[:, None] * jnp.log1p(-_clip(jnp.exp(log_p))), chosen)


def _box_loss(
    deltas: Float[Array, "R #C 4"],
    boxes: Float[Array, "R 4"],
    labels: Labels,
    chosen: Bool[Array, "R C"],
) -> Float[Array, ""]:
    targets = jnp.where(chosen.any(axis=1, keepdims=True), labels.targets, boxes)
    error = jnp.abs(deltas - encode(boxes, targets, BOX_WEIGHTS)[:, None]).sum(axis=2)
    return jnp.where(chosen, labels.weights[:, None] * error, 0).sum()


def _masked_sum(values: Array, chosen: Array) -> Ratio:
    return jnp.sum(values, where=chosen), chosen.sum(dtype=jnp.float32)


def _clip(p: Array) -> Array:
    return jnp.clip(p, _EPSILON, 1 - _EPSILON)
