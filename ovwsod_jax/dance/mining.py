"""How MIST, PCL and SLV find pseudo boxes without clusters.

Each slot of the `Supervision` then stands for one tagged class, and holds every proposal.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from ovwsod_jax.dance.examples import Supervision
from ovwsod_jax.dance.labels import PseudoBoxes
from ovwsod_jax.ops import components
from ovwsod_jax.ops.boxes import overlap
from ovwsod_jax.ops.padding import inside

_MIST_PERCENT, _MIST_APART = 15, 0.2
_PCL_LINKED, _PCL_CENTRES = 0.4, 5
_LEAST_VOTE, VOTED_SLOTS = 0.001, 16


def mist(
    boxes: Float[Array, "R #C 4"], scores: Float[Array, "R _"], given: Supervision
) -> PseudoBoxes:
    """Of a class's best 15%, those that overlap no better one."""

    def one(label: Array, members: Array) -> tuple[Array, ...]:
        slots = max(len(boxes) * _MIST_PERCENT // 100, 1)
        best, index = lax.top_k(jnp.where(members, scores[:, label], -1), slots)
        top, rank = boxes[index, label % boxes.shape[1]], jnp.arange(slots)
        beaten = overlap(top[:, None], top).at_least(_MIST_APART) & (rank[:, None] < rank)
        taken = rank < jnp.maximum(members.sum() * _MIST_PERCENT // 100, 1)
        return top, best, taken & ~beaten.any(axis=0)

    return PseudoBoxes.by_slot(given, *jax.vmap(one)(given.classes, given.members))


def top_group(scores: Float[Array, " R"], count: Int[Array, ""]) -> Int[Array, ""]:
    """The size of the highest group of the best split into three, by exact 1-D k-means.

    The first `count` scores are real, and fall.
    """
    ends = jnp.arange(1, len(scores) + 1)
    scores = jnp.where(ends <= count, scores / scores[0], 0)
    sums, first, second = jnp.cumsum(scores), ends[:, None], ends
    # The least variance within groups is the most of this.
    merit = (sums**2 / ends)[:, None] + (sums - sums[:, None]) ** 2 / (second - first)
    merit += (sums[-1] - sums) ** 2 / (count - second)
    return jnp.where((first < second) & (second < count), merit, -1).max(axis=1).argmax() + 1


def pcl(
    boxes: Float[Array, "R 4"],
    scores: Float[Array, "R _"],
    given: Supervision,
    top_sizes: Int[Array, " M"] | None = None,
) -> PseudoBoxes:
    """The centres of the overlaps among a class's best proposals. They are lost to later classes.

    `top_sizes` replaces the k-means.
    """
    links = overlap(boxes[:, None], boxes).above(_PCL_LINKED) | jnp.eye(len(boxes), dtype=bool)
    slots = min(_PCL_CENTRES, len(boxes))

    def one(slot: Array, pool: Array) -> tuple[Array, PyTree]:
        own = jnp.where(pool, jnp.maximum(scores[:, given.classes[slot]], 1e-9), -1)
        order = jnp.argsort(-own, stable=True)
        size = top_group(own[order], pool.sum()) if top_sizes is None else top_sizes[slot]

        def take(state: tuple[Array, Array]) -> tuple[Array, Array]:
            left, centres = state
            centre = jnp.where(left, (links & left).sum(axis=1), 0).argmax()
            linked = links[centre] & left
            return left & ~linked, centres.at[centre].set(own.max(where=linked, initial=0))

        start = take((pool & (jnp.argsort(order) < size), own * 0))
        _, centres = lax.while_loop(lambda state: state[0].sum() > _PCL_CENTRES, take, start)
        best, index = lax.top_k(centres, slots)
        return pool.at[index].min(best == 0), (boxes[index], best, best > 0)

    return PseudoBoxes.by_slot(given, *_each_class(one, given.members[0], given))


def slv(
    boxes: Float[Array, "R 4"],
    scores: Float[Array, "R _"],
    given: Supervision,
    thresholds: Float[Array, " C"],
    size: Int[Array, " 2"],
    canvas: tuple[int, int],
) -> tuple[PseudoBoxes, Int[Array, ""]]:
    """The regions of the image that a class's proposals vote for, each with a score of 1.

    Also how many classes have more than VOTED_SLOTS regions, of which the topmost are kept.
    """
    real, (x1, y1, x2, y2) = inside(canvas, size), jnp.trunc(boxes).T[..., None]
    rows, columns = (jnp.arange(side) for side in canvas)
    rows, columns = (y1 <= rows) & (rows <= y2), (x1 <= columns) & (columns <= x2)

    def one(slot: Array, _: None) -> tuple[None, PyTree]:
        label, members = given.classes[slot], given.members[slot]
        voters = members & (scores[:, label] > _LEAST_VOTE)
        votes = jnp.where(jnp.where(voters.any(), voters, members), scores[:, label], 0)
        heat = jnp.matmul(rows.T * votes, columns.astype(float), precision="highest")
        low, high = heat.min(where=real, initial=jnp.inf), heat.max(where=real, initial=0)
        hot = real & ((heat - low > thresholds[label] * (high - low)) | (high == low))
        return None, components.boxes(hot, VOTED_SLOTS)

    regions, valid, more = _each_class(one, None, given)
    return PseudoBoxes.by_slot(given, regions, jnp.ones(valid.shape), valid), more.sum()


def _each_class(
    function: Callable[[Array, PyTree], tuple[PyTree, PyTree]], state: PyTree, given: Supervision
) -> PyTree:
    """`lax.scan` over the slots, which stops after those in use. The others' results are zeros."""
    used = given.members.any(axis=1).sum()
    # Derived from the inputs, so that inside shard_map the carry varies over the mesh.
    results = jax.tree.map(
        lambda like: jnp.full((len(given.classes), *like.shape), used * 0, like.dtype),
        jax.eval_shape(function, used, state)[1],
    )

    def turn(slot: Array, carry: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        state, result = function(slot, carry[0])
        return state, jax.tree.map(lambda rows, row: rows.at[slot].set(row), carry[1], result)

    return lax.fori_loop(used * 0, used, turn, (state, results))[1]
