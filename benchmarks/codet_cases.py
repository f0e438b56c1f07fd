"""CoDet's rows, for the paper's OV-COCO model with random weights in MSRA's layout."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from benchmarks import torch_codet
from benchmarks.common import (
    Case,
    Setting,
    first_rate,
    flops_of,
    onnx_scores,
    our_step,
    random_boxes,
)
from ovwsod_jax import settings
from ovwsod_jax.codet import inference, model, objective, start
from ovwsod_jax.codet.examples import Boxed, Captioned, View, make_truth, make_view
from ovwsod_jax.codet.network import Network
from ovwsod_jax.data.canvases import stack
from ovwsod_jax.data.embeddings import unit_rows
from ovwsod_jax.engine import method as methods
from ovwsod_jax.engine.mesh import compute_dtype, per_image, place, shard

_OBJECTS, _CLASSES, _BASE, _CONCEPTS = 7, 80, 48, 634


@functools.cache
def _model() -> tuple[ConfigDict, Network, dict[str, Any]]:
    config, rng = settings.load("codet_ovcoco", {"model.weights": ""}), np.random.default_rng(0)
    tables = {
        "classes": unit_rows(rng.normal(size=(_CLASSES, 512))),
        "concepts": unit_rows(rng.normal(size=(_CONCEPTS, 512))),
        "boxed": np.float32(np.arange(_CLASSES) < _BASE),
    }
    params = jax.device_get(start.parameters(config, tables, jax.random.key(0)))
    return config, model.build(config, params, compute_dtype(config.precision)), params


def _theirs(setting: Setting) -> torch_codet.Codet:
    _, network, params = _model()
    return torch_codet.Codet(params, network.rpn.anchors).to(setting.device)


def _views(count: int, size: tuple[int, int]) -> list[View]:
    images = np.random.default_rng(0).integers(0, 256, (count, *size, 3), np.uint8)
    return [make_view(image, size, size, size) for image in images]


def _step(setting: Setting, losses: Callable, batch: Any, name: str, *inputs: Any) -> Case:
    """An update from one kind of image. `name` is the baseline's method for it."""
    (config, network, params), theirs = _model(), _theirs(setting)
    ours, flops = our_step(
        setting, config, lambda p, x, _: losses(config, network, p, x), params, batch
    )
    loss = functools.partial(getattr(theirs, name), setting.tensor(batch.view.image), *inputs)
    step = functools.partial(torch_codet.Trainer(theirs, first_rate(config)).step, loss)
    return Case(ours, step, flops=flops, images=len(batch.seed), compiled=theirs.dense_parts())


def detection_step(setting: Setting) -> Case:
    setting, train = setting.or_else((800, 1067), (1, 2)), _model()[0].train
    train.block_size, rng, rows, truths = setting.batch, np.random.default_rng(0), [], []
    anchors = 15 * np.prod(-(-np.array(setting.size) // 16))
    for seed, view in enumerate(_views(setting.batch, setting.size)):
        boxes, labels = (
            random_boxes(rng, _OBJECTS, setting.size),
            rng.integers(_BASE, size=_OBJECTS),
        )
        rows.append(Boxed(view, make_truth(boxes, labels, train.object_slots), np.uint32(seed)))
        # The baseline gets our random numbers, so that the losses can be compared.
        keys, counts = jax.random.split(jax.random.key(seed)), (anchors, train.proposals + _OBJECTS)
        luck = [jax.random.uniform(key, (count,)) for key, count in zip(keys, counts, strict=True)]
        truths.append(torch_codet.Truth(*map(setting.tensor, (boxes, labels, *luck))))
    return _step(setting, objective.box_losses, stack(rows), "box_loss", truths)


def caption_step(setting: Setting) -> Case:
    setting, rng = setting.or_else((400, 533), (8, 8)), np.random.default_rng(0)
    _model()[0].train.caption_block_size = count = setting.batch + setting.batch % 2
    batch = Captioned(
        stack(_views(count, setting.size)),
        np.arange(count)[:, None] // 2,
        np.ones((count, 1, _CONCEPTS), bool),
        unit_rows(rng.normal(size=(count, 512))),
        np.arange(count, dtype=np.uint32),
    )
    inputs = setting.tensor(batch.concept[:, 0]), setting.tensor(batch.caption)
    return _step(setting, objective.caption_losses, batch, "caption_loss", *inputs)


def infer(setting: Setting) -> Case:
    config, network, params = _model()
    view = stack(_views(1, setting.size or (800, 1067)))
    detect = per_image(functools.partial(inference.detect, config.eval, network), setting.mesh)
    inputs = place(params, setting.mesh), shard(view, setting.mesh)
    theirs = _theirs(setting)
    return Case(
        lambda: detect(*inputs).scores,
        functools.partial(theirs.detect, setting.tensor(view.image)),
        flops=flops_of(detect, *inputs),
        compiled=theirs.dense_parts(),
    )


def onnx(setting: Setting) -> Case:
    (config, _, params), (view,) = _model(), _views(1, setting.size or (800, 1067))
    servable = methods.create(config, ()).servable(params, False)
    return infer(setting)._replace(ours=onnx_scores(servable, image=view.image))


CASES = {
    "codet_train_detection": detection_step,
    "codet_train_caption": caption_step,
    "codet_infer": infer,
    "codet_onnx": onnx,
}
