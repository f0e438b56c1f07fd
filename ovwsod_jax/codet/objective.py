"""The loss terms of one device's share of a batch. It runs inside `shard_map`."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32
from ml_collections import ConfigDict

from ovwsod_jax.codet import captions, masks, regions
from ovwsod_jax.codet.discovery import supports
from ovwsod_jax.codet.examples import Batch, Boxed, Captioned
from ovwsod_jax.codet.network import Candidates, Network
from ovwsod_jax.engine.mesh import AXIS
from ovwsod_jax.engine.method import Term
from ovwsod_jax.engine.step import block_sums, over_images
from ovwsod_jax.nets.weights import CONSTANTS, Params

_Losses = tuple[dict[str, Term], dict[str, Float[Array, " B"]]]


def losses(config: ConfigDict, network: Network, params: Params, batch: Batch) -> _Losses:
    """In the CoDet stage each kind of image weighs a half, as on half of the authors' devices."""
    if batch.captioned is None:
        return box_losses(config, network, params, batch.boxed)
    terms, counters = box_losses(config, network, params, batch.boxed, share=0.5)
    more_terms, more_counters = caption_losses(config, network, params, batch.captioned)
    halves = {name: t._replace(total=t.total / 2) for name, t in (terms | more_terms).items()}
    return halves, counters | more_counters


def box_losses(
    config: ConfigDict, network: Network, params: Params, batch: Boxed, share: float = 1.0
) -> _Losses:
    """`share` is the share of the authors' devices that would hold boxed images."""
    train, constants, stages = config.train, params[CONSTANTS], network.stages

    def forward(image: Boxed) -> tuple:
        net, truth = network.bound(params), image.truth
        anchor_key, region_key = jax.random.split(jax.random.key(image.seed))
        scene = net.look(image.view, _depth_key(image.seed))
        proposals = net.propose(scene, image.view, train.candidates, train.proposals)
        chosen = regions.sample_regions(region_key, proposals, truth, train.regions, stages[0])
        passes, mask = [(chosen, *net.describe(scene, chosen.boxes))], None
        if truth.outlines is not None:
            first = jax.tree.map(lambda x: x[: train.regions // 4], chosen)
            logits = net.segment(scene, first.boxes)
            outlines = jax.tree.map(lambda x: x[first.objects], truth.outlines)
            assert logits is not None
            mask = masks.loss(logits, first.boxes, outlines, first.labels >= 0)
        for number in range(1, len(stages)):
            chosen, _, deltas = passes[-1]
            boxes, filled = regions.refine(
                chosen.boxes, deltas, stages[number - 1], image.view.size
            )
            chosen = regions.label(boxes, chosen.valid & filled, truth, stages[number])
            passes.append((chosen, *net.describe(scene, chosen.boxes, number)))
        return net.proposal_losses(scene, truth, anchor_key), passes, mask

    proposing, passes, mask = over_images(forward, batch, train.accumulation)
    terms = {name: Term(total, n, train.block_size) for name, (total, n) in proposing.items()}
    if network.pools_counts:
        terms = {name: _pooled(term, share) for name, term in terms.items()}
    for number, (chosen, embeddings, deltas) in enumerate(passes):
        logits = regions.classify(embeddings, constants["classes"])
        counted = jnp.broadcast_to(constants["boxed"] > 0, logits[:, 0].shape)
        if batch.draws is not None:
            counted = _federated(chosen, batch.draws[:, number], logits.shape[2], train.block_size)
        both = jax.vmap(functools.partial(regions.losses, stage=stages[number]))
        totals = both(logits, deltas, chosen, batch.truth, counted)
        for name, total in zip(("loss_cls", "loss_box_reg"), totals, strict=True):
            terms[_named(name, number, stages)] = Term(total, chosen.valid.sum(1), train.block_size)
    counters = {
        "foreground_regions": jnp.sum(passes[0][0].labels >= 0, axis=1),
        "objects_dropped": batch.truth.dropped,
    }
    if mask:
        terms["loss_mask"] = Term(mask[0], mask[1], train.block_size)
    return terms, {name: count.astype(jnp.float32) for name, count in counters.items()}


def _pooled(term: Term, share: float) -> Term:
    """Divided by the mean count over all of the authors' devices, or by 1 if that is less."""
    total, count, block_size = term
    images = len(total) * lax.axis_size(AXIS)
    pooled = jnp.maximum(share * lax.psum(count.sum(), AXIS), -(-images // block_size))
    return Term(total / pooled, jnp.full_like(total, 1 / images), images)


def _federated(
    chosen: regions.Regions, draws: Int[Array, "B n"], classes: int, block_size: int
) -> Array:
    labels = jax.nn.one_hot(chosen.labels % (classes + 1), classes + 1)
    counts, block = block_sums(labels.sum(axis=1, where=chosen.valid[..., None]), block_size)
    return jax.vmap(regions.federated)(counts[block] > 0, draws)


def caption_losses(
    config: ConfigDict, network: Network, params: Params, batch: Captioned
) -> _Losses:
    settings, block_size = config.loss, config.train.caption_block_size
    concepts = jnp.asarray(params[CONSTANTS]["concepts"])
    rows = lax.axis_index(AXIS) * len(batch.seed) + jnp.arange(len(batch.seed))
    texts = None if batch.caption is None else lax.all_gather(batch.caption, AXIS, tiled=True)

    def look(image: Captioned) -> list[Candidates]:
        sizes = config.train.candidates, config.discovery.regions
        return network.bound(params).candidates(image.view, *sizes, _depth_key(image.seed))

    def one(
        stage: int, image: Captioned, row: Array, found: Candidates, others: Array
    ) -> tuple[dict[str, Array], Array]:
        concept, (proposals, own, whole) = image.concept[stage], found
        shares = network.bound(params).discoverer(stage)(own, proposals, others, concepts[concept])
        counted = image.counted[stage] & proposals.valid.any()
        totals = {
            "loss_region_word": captions.region_word(shares @ own, concepts, concept, counted)
        }
        if texts is not None:
            total = captions.image_text(whole, texts, row, block_size, settings.near, settings.far)
            totals["loss_image_text"] = settings.image_text * total * whole.any()
        return totals, shares.max()

    terms = {}
    for stage, found in enumerate(over_images(look, batch, config.train.accumulation)):
        # A group may straddle devices.
        everyone = lax.all_gather(found.embeddings, AXIS, tiled=True)
        others = everyone[supports(rows, config.discovery.group_size)]
        totals, top_share = jax.vmap(functools.partial(one, stage))(batch, rows, found, others)
        for name, total in totals.items():
            term = Term(settings.captions * total, jnp.ones_like(total), block_size)
            terms[_named(name, stage, network.stages)] = term
    return terms, {"top_share": top_share}


def _depth_key(seed: UInt32[Array, ""]) -> PRNGKeyArray:
    return jax.random.fold_in(jax.random.key(seed), 2)


def _named(name: str, number: int, stages: Sequence[regions.Stage]) -> str:
    return f"{name}_stage{number}" if len(stages) > 1 else name
