"""DANCE's rows, and those of the operations."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from ml_collections import ConfigDict
from torchvision import ops

from benchmarks import torch_dance
from benchmarks.common import Case, Setting, first_rate, onnx_scores, our_step, random_boxes
from ovwsod_jax import settings
from ovwsod_jax.dance.batches import Batch
from ovwsod_jax.dance.examples import make_supervision, make_view
from ovwsod_jax.dance.hgps import Hgps
from ovwsod_jax.dance.inference import Predictor, Regions
from ovwsod_jax.dance.method import Dance
from ovwsod_jax.data.canvases import stack
from ovwsod_jax.data.proposals import Proposals
from ovwsod_jax.engine.mesh import shard
from ovwsod_jax.ops.nms import detect
from ovwsod_jax.ops.roi_align import roi_align
from ovwsod_jax.ops.roi_pool import roi_pool

_CLASSES = 20


def _image(setting: Setting, seed: int) -> tuple[np.ndarray, np.ndarray, Proposals]:
    """Pixels, two tags, and proposals that HGPS has clustered around three blobs."""
    rng, (height, width) = np.random.default_rng(seed), setting.size
    y, x = np.mgrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
    blobs = [
        np.exp(-((y - a) ** 2 + (x - b) ** 2) * 30) for a, b in ((0.3, 0.2), (0.7, 0.8), (0.5, 0.5))
    ]
    plain = Proposals.plain(
        random_boxes(rng, setting.proposals - 3, setting.size), np.ones(setting.proposals - 3)
    )
    proposals = Hgps()(plain, [(3, np.maximum(*blobs[:2])), (14, blobs[2])])
    pixels = rng.integers(0, 256, (height, width, 3), np.uint8)
    return pixels, np.isin(np.arange(_CLASSES), (3, 14)), proposals


@functools.cache
def _model() -> tuple[ConfigDict, Dance, dict[str, Any]]:
    config = settings.load("dance_voc07", {"model.weights": "", "eval.tta": "false"})
    method = Dance(config, [str(i) for i in range(_CLASSES)])
    return config, method, jax.device_get(method.init(jax.random.key(0)))


def dance_train(setting: Setting) -> Case:
    config, method, params = _model()
    config.train.block_size = setting.batch
    images = [_image(setting, seed) for seed in range(setting.batch)]
    shape, size = (*setting.size, setting.proposals), setting.size
    rows = [
        Batch(
            make_view(pixels, size, size, proposals.boxes, shape),
            make_supervision(proposals, tags, setting.proposals, config.train.cluster_slots),
        )
        for pixels, tags, proposals in images
    ]
    batch = stack(rows)
    ours = our_step(setting, config, method.loss, params, batch)
    trainer = torch_dance.Trainer(torch_dance.Dance(params).to(setting.device), first_rate(config))
    pixels = setting.tensor(batch.view.image)
    theirs = []
    for _, tags, each in images:
        fields = (
            each.boxes.astype(np.float32),
            tags,
            each.cluster_classes.astype(int),
            each.cluster_members,
        )
        theirs.append(torch_dance.Image(*map(setting.tensor, fields)))
    return Case(ours, functools.partial(trainer.step, pixels, theirs))


def dance_infer(setting: Setting) -> Case:
    config, method, params = _model()
    pixels, _, proposals = _image(setting, 0)
    size, boxes = setting.size, proposals.boxes.astype(np.float32)
    view = shard(stack([make_view(pixels, size, size, boxes, (*size, len(boxes)))]), setting.mesh)
    predictor = Predictor(config, method.network(params), params, setting.mesh)
    model = torch_dance.Dance(params).to(setting.device)
    return Case(
        lambda: predictor.select(None, Regions(*predictor.score(predictor.params, view))).scores,
        functools.partial(model.detect, setting.tensor(pixels[None]), setting.tensor(boxes)),
    )


def dance_onnx(setting: Setting) -> Case:
    (_, method, params), (pixels, _, proposals) = _model(), _image(setting, 0)
    boxes = proposals.boxes.astype(np.float32)
    ours = onnx_scores(method.servable(params, False), image=pixels, proposals=boxes)
    return dance_infer(setting)._replace(ours=ours)


def _pooling_inputs(setting: Setting, stride: int, channels: int, count: int) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    shape = (setting.size[0] // stride - 1, setting.size[1] // stride - 1, channels)
    features, boxes = rng.standard_normal(shape, np.float32), random_boxes(rng, count, setting.size)
    maps = setting.tensor(features).permute(2, 0, 1)[None].contiguous()
    return *jax.device_put((features, boxes)), maps, [setting.tensor(boxes)]


def _channels_last(x: torch.Tensor) -> torch.Tensor:
    return x.permute(0, 2, 3, 1)


def roi_pool_forward(setting: Setting) -> Case:
    features, boxes, maps, rois = _pooling_inputs(setting, 8, 512, setting.proposals)
    pool = jax.jit(functools.partial(roi_pool, stride=8))
    return Case(
        lambda: pool(features, boxes), lambda _: ops.roi_pool(maps, rois, 7, 1 / 8), _channels_last
    )


def _roi_align(setting: Setting, backward: bool) -> Case:
    features, boxes, maps, rois = _pooling_inputs(setting, 16, 1024, setting.proposals // 4 + 12)
    pool = functools.partial(roi_align, stride=16, bins=14)
    ours = jax.jit(jax.grad(lambda *x: (pool(*x) ** 2).sum()) if backward else pool)
    maps.requires_grad_(backward)

    def baseline(_: bool) -> torch.Tensor:
        pooled = ops.roi_align(maps, rois, 14, 1 / 16, sampling_ratio=0, aligned=True)
        return torch.autograd.grad(pooled.square().sum(), maps)[0] if backward else pooled

    return Case(lambda: ours(features, boxes), baseline, _channels_last)


def nms_per_class(setting: Setting) -> Case:
    rng = np.random.default_rng(0)
    boxes = random_boxes(rng, setting.proposals, setting.size)
    # As from a trained model: most scores are tiny, and the high ones crowd around a few objects.
    closeness = ops.box_iou(torch.tensor(boxes), torch.tensor(boxes[:_CLASSES])).numpy()
    scores = np.exp(8 * closeness + rng.normal(-11, 1.5, closeness.shape)).astype(np.float32)
    arrays = jax.device_put(
        (boxes[:, None], scores, np.ones(len(boxes), bool), np.array(setting.size))
    )
    ours = jax.jit(functools.partial(detect, score_threshold=1e-5, nms_threshold=0.3, limit=100))
    tensors = setting.tensor(boxes), setting.tensor(scores)
    return Case(lambda: ours(*arrays).scores, lambda _: torch_dance.select(*tensors))


_CASES: dict[str, Callable[[Setting], Case]] = {
    "dance_train": dance_train,
    "dance_infer": dance_infer,
    "dance_onnx": dance_onnx,
    "roi_pool": roi_pool_forward,
    "roi_align": functools.partial(_roi_align, backward=False),
    "roi_align_backward": functools.partial(_roi_align, backward=True),
    "nms": nms_per_class,
}
CASES = {
    name: lambda setting, case=case: case(setting.or_else((688, 917), 2))
    for name, case in _CASES.items()
}
