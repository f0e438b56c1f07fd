"""The shapes of a run, from its config alone."""

from typing import Any

import numpy as np
from jaxtyping import PyTree
from ml_collections import ConfigDict

from ovwsod_jax.codet.examples import Batch, Boxed, Captioned, View, make_truth, make_view
from ovwsod_jax.codet.model import stage_count
from ovwsod_jax.codet.source import Source
from ovwsod_jax.codet.start import initialiser
from ovwsod_jax.data.outlines import outline
from ovwsod_jax.engine import start
from ovwsod_jax.nets import backbones
from ovwsod_jax.nets.weights import CONSTANTS, Params, is_at_hand

# That of CLIP's and OWL-ViT's text towers.
_TEXT_WIDTH = 512


def parameters(config: ConfigDict, classes: int, concepts: int) -> Params:
    model = config.model
    given = backbones.load(model.backbone, model.weights) if is_at_hand(model.weights) else {}
    sizes = dict(classes=(classes, _TEXT_WIDTH), concepts=(concepts, _TEXT_WIDTH), boxed=(classes,))
    tables = start.shapes_of({name: np.empty(size, np.float32) for name, size in sizes.items()})
    params = start.shapes(initialiser(config, given | {CONSTANTS: tables}))
    return params | {CONSTANTS: params[CONSTANTS] | tables}


def batches(config: ConfigDict, params: Params) -> list[PyTree]:
    """The largest of each stage."""
    train, stages, seed = config.train, stage_count(config), np.uint32(0)

    def view(use: str) -> View:
        canvas, pixel = Source(config, (), use).largest(), np.zeros((1, 1, 3), np.uint8)
        if config.model.cache_features:
            backbone = backbones.build(config.model.backbone, params["backbone"])
            canvas, pixel = canvas // backbone.stride, np.zeros((1, 1, backbone.width), np.float16)
        return make_view(pixel, (1, 1), (1, 1), canvas.tolist())

    outlines = outline([], np.asarray, train.vertex_slots)
    truth = make_truth(
        np.zeros((0, 4)),
        [],
        train.object_slots,
        outlines if config.model.mask_channels else None,
        np.zeros((0, 4)) if config.loss.ignore_difficult else None,
    )
    draws = np.zeros((stages, config.loss.federated), np.int32) if config.loss.federated else None
    boxed: list[Any] = [truth, seed, draws]
    captioned: list[Any] = [
        view("captions"),
        np.zeros(stages, np.int32),
        np.zeros((stages, len(params[CONSTANTS]["concepts"])), bool),
        np.zeros(_TEXT_WIDTH, np.float32) if config.loss.image_text else None,
        seed,
    ]
    alone = start.shapes_of(Boxed(view("box"), *boxed), train.batch_size * train.box_stage_factor)
    mixed = Batch(
        start.shapes_of(Boxed(view("train"), *boxed), train.batch_size),
        start.shapes_of(Captioned(*captioned), train.batch_size * train.caption_ratio),
    )
    return [Batch(alone), mixed]
