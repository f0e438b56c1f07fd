"""The DANCE losses of one image, each as a sum and the count that normalises it."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ovwsod_jax.dance.examples import Supervision
from ovwsod_jax.dance.heads import BOX_WEIGHTS, Logits, stage_scores
from ovwsod_jax.dance.labels import IGNORED, Labels, PseudoBoxes, all_members, assign, best_members
from ovwsod_jax.ops.boxes import encode

Ratio = tuple[Float[Array, ""], Float[Array, ""]]

_EPSILON = 1e-6
_UNIT_BOX = (0.0, 0.0, 1.0, 1.0)


def image_losses(
    logits: Logits,
    boxes: Float[Array, "R 4"],
    valid: Bool[Array, " R"],
    given: Supervision,
    *,
    ignore_below: float = 0.1,
    weighted: bool = True,
) -> dict[str, Ratio]:
    """Every term, under the authors' names. The defaults are the paper's.

    Args:
      ignore_below: A proposal with a lower IoU with every pseudo box is not called background.
        It learns only that absent classes are absent.
      weighted: Whether a refinement stage trusts a pseudo box by its teacher's score.
    """
    boxes = jnp.where(valid[:, None], boxes, jnp.array(_UNIT_BOX))
    present = jnp.append(given.tags, True)
    losses = {"loss_img_cls": _tag_loss(stage_scores(logits, 0, valid), present)}
    for stage, pseudo in enumerate(pseudo_boxes(logits, boxes, valid, given)):
        labels = assign(boxes, pseudo, len(given.tags), ignore_below)
        if not weighted:
            labels = labels._replace(weights=jnp.ones(len(boxes)))
        suffix = f"_r{stage}" if stage else ""
        log_p = jax.nn.log_softmax(logits.classes[stage], axis=1)
        losses[f"loss_cls{suffix}"] = _class_loss(log_p, labels, valid)
        losses[f"loss_cls_ignore{suffix}"] = _absence_loss(log_p, labels, valid, ~present)
    if logits.deltas is not None:
        losses[f"loss_box_reg{suffix}"] = _box_loss(logits.deltas, boxes, labels, valid)
    return losses


def pseudo_boxes(
    logits: Logits, boxes: Float[Array, "R 4"], valid: Bool[Array, " R"], given: Supervision
) -> list[PseudoBoxes]:
    """What teaches each stage: the clusters teach WSBDN, and each stage teaches the next."""
    logits = lax.stop_gradient(logits)
    teachers = [stage_scores(logits, k, valid) for k in range(len(logits.classes) - 1)]
    first = all_members(boxes, jax.nn.softmax(logits.classes[0], axis=1), given)
    return [first, *(best_members(boxes, scores, given) for scores in teachers)]


def _tag_loss(scores: Float[Array, "R C+1"], present: Bool[Array, " C+1"]) -> Ratio:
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
    deltas: Float[Array, "R C 4"],
    boxes: Float[Array, "R 4"],
    labels: Labels,
    valid: Bool[Array, " R"],
) -> Ratio:
    chosen = valid[:, None] & (labels.classes[:, None] == jnp.arange(deltas.shape[1]))
    error = jnp.abs(deltas - encode(boxes, labels.targets, BOX_WEIGHTS)[:, None]).sum(axis=2)
    return _masked_sum(labels.weights[:, None] * error, chosen)[0], valid.sum(dtype=jnp.float32)


def _masked_sum(values: Array, chosen: Array) -> Ratio:
    return jnp.sum(values, where=chosen), chosen.sum(dtype=jnp.float32)


def _clip(p: Array) -> Array:
    return jnp.clip(p, _EPSILON, 1 - _EPSILON)
