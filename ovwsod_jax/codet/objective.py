"""The loss terms of one device's share of a batch. It runs inside `shard_map`."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float
from ml_collections import ConfigDict

from ovwsod_jax.codet import captions, regions, rpn
from ovwsod_jax.codet.discovery import supports
from ovwsod_jax.codet.examples import Batch, Boxed, Captioned, View
from ovwsod_jax.codet.model import Network
from ovwsod_jax.engine.mesh import AXIS
from ovwsod_jax.engine.method import Term
from ovwsod_jax.nets.weights import CONSTANTS, Params
from ovwsod_jax.ops.sampling import sample

_Losses = tuple[dict[str, Term], dict[str, Float[Array, " B"]]]


def losses(config: ConfigDict, network: Network, params: Params, batch: Batch) -> _Losses:
    """In the CoDet stage each kind of image weighs a half, as on half of the authors' devices."""
    terms, counters = box_losses(config, network, params, batch.boxed)
    if batch.captioned is None:
        return terms, counters
    more_terms, more_counters = caption_losses(config, network, params, batch.captioned)
    halves = {name: t._replace(total=t.total / 2) for name, t in (terms | more_terms).items()}
    return halves, counters | more_counters


def box_losses(config: ConfigDict, network: Network, params: Params, batch: Boxed) -> _Losses:
    train, constants = config.train, params[CONSTANTS]

    def one(image: Boxed) -> tuple[Array, ...]:
        net, truth = network.bound(params), image.truth
        anchor_key, region_key = jax.random.split(jax.random.key(image.seed))
        scene = net.look(image.view)
        drawn = sample(
            anchor_key, *rpn.label(scene.anchors, truth), train.anchors, train.anchors // 2
        )
        proposals = rpn.propose(scene.anchors, image.view.size, train.candidates, train.proposals)
        chosen = regions.sample_regions(region_key, proposals, truth, train.regions)
        embeddings, deltas = net.describe(scene, chosen.boxes)
        logits = regions.classify(embeddings, constants["classes"])
        return (
            *rpn.losses(scene.anchors, truth, drawn),
            *regions.losses(logits, deltas, chosen, constants["boxed"] > 0),
            chosen.valid.sum(dtype=jnp.float32),
            jnp.sum(chosen.labels >= 0, dtype=jnp.float32),
        )

    rpn_cls, rpn_loc, cls, box_reg, count, foreground = jax.vmap(one)(batch)
    anchors = jnp.full_like(count, train.anchors)
    terms = {
        "loss_rpn_cls": Term(rpn_cls, anchors, train.block_size),
        "loss_rpn_loc": Term(rpn_loc, anchors, train.block_size),
        "loss_cls": Term(cls, count, train.block_size),
        "loss_box_reg": Term(box_reg, count, train.block_size),
    }
    dropped = batch.truth.dropped.astype(jnp.float32)
    return terms, {"foreground_regions": foreground, "objects_dropped": dropped}


def caption_losses(
    config: ConfigDict, network: Network, params: Params, batch: Captioned
) -> _Losses:
    settings, block_size = config.loss, config.train.caption_block_size
    concepts = jnp.asarray(params[CONSTANTS]["concepts"])

    def look(view: View) -> tuple[rpn.Proposals, Array, Array]:
        return network.bound(params).candidates(
            view, config.train.candidates, config.discovery.regions
        )

    proposals, embeddings, whole = jax.vmap(look)(batch.view)
    rows = lax.axis_index(AXIS) * len(whole) + jnp.arange(len(whole))
    # A group may straddle devices.
    others = lax.all_gather(embeddings, AXIS, tiled=True)[
        supports(rows, config.discovery.group_size)
    ]

    def discover(
        image: Captioned, own: Array, found: rpn.Proposals, others: Array
    ) -> tuple[Array, ...]:
        shares = network.bound(params).discovery(own, found, others, concepts[image.concept])
        counted = jnp.full(len(concepts), found.valid.any())
        if settings.mask_mentioned:
            counted &= ~image.mentioned | (jnp.arange(len(concepts)) == image.concept)
        return captions.region_word(shares @ own, concepts, image.concept, counted), shares.max()

    totals = {}
    totals["loss_region_word"], top_share = jax.vmap(discover)(batch, embeddings, proposals, others)
    if batch.caption is not None:
        texts = lax.all_gather(batch.caption, AXIS, tiled=True)
        totals["loss_image_text"] = settings.image_text * jax.vmap(
            lambda z, row: captions.image_text(
                z, texts, row, block_size, settings.near, settings.far
            )
        )(whole, rows)
    ones = jnp.ones_like(top_share)
    terms = {
        name: Term(settings.captions * each, ones, block_size) for name, each in totals.items()
    }
    return terms, {"top_share": top_share}
