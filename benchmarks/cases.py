"""DANCE's rows, and those of the operations."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from ml_collections import ConfigDict
from torchvision import ops

from benchmarks import torch_dance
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
from ovwsod_jax.dance.batches import Batch
from ovwsod_jax.dance.examples import make_supervision, make_view
from ovwsod_jax.dance.hgps import Hgps
from ovwsod_jax.dance.inference import Predictor, Regions, average
from ovwsod_jax.dance.method import Dance
from ovwsod_jax.data.canvases import stack
from ovwsod_jax.data.images import resize, scaled_size
from ovwsod_jax.data.proposals import Proposals
from ovwsod_jax.engine.mesh import shard
from ovwsod_jax.ops.compiling import jit
from ovwsod_jax.ops.host_boxes import mirror, rescale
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

    def padded(slots: int) -> Batch:
        size, clusters = setting.size, config.train.cluster_slots
        return stack(
            [
                Batch(
                    make_view(pixels, size, size, proposals.boxes, (*size, slots)),
                    make_supervision(proposals, tags, slots, clusters),
                )
                for pixels, tags, proposals in images
            ]
        )

    # As many slots as in the paper's recipe, where half of them are empty too.
    batch = padded(2 * setting.proposals)
    ours, flops = our_step(setting, config, method.loss, params, batch, padded(setting.proposals))
    model = torch_dance.Dance(params).to(setting.device)
    trainer = torch_dance.Trainer(model, first_rate(config))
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
    baseline = functools.partial(trainer.step, pixels, theirs)
    return Case(ours, baseline, flops=flops, images=setting.batch, compiled=model.dense_parts())


def dance_infer(setting: Setting, tta: bool = False) -> Case:
    config, method, params = _model()
    config, (pixels, _, proposals) = copy.deepcopy(config), _image(setting, 0)
    config.eval.tta, size, boxes = tta, setting.size, proposals.boxes.astype(np.float32)
    # The paper's views of a 688-pixel image, and as much smaller for a smaller one.
    sides = [side * min(size) // 688 for side in config.eval.tta_short_sides]
    sizes = [scaled_size(size, side, 4000) for side in sides for _ in range(2)] if tta else [size]
    ours, theirs = [], []
    for i, own in enumerate(sizes):
        image, moved = resize(pixels, own), rescale(boxes, size, own)
        image, moved = (image[:, ::-1].copy(), mirror(moved, own[1])) if i % 2 else (image, moved)
        view = make_view(image, own, own, moved, (*own, len(boxes)))
        ours.append(shard(stack([view]), setting.mesh))
        theirs.append((setting.tensor(image[None]), setting.tensor(moved)))
    predictor = Predictor(config, method.network(params), params, setting.mesh)

    def detect() -> Any:
        views = [Regions(*predictor.score(predictor.params, view)) for view in ours]
        if not tta:
            return predictor.select(None, views[0]).scores
        rows = [Regions(*(field[0] for field in view)) for view in jax.device_get(views)]
        return predictor.found([average(rows, size)])[0].scores

    model, floor = torch_dance.Dance(params).to(setting.device), 1e-8 if tta else 1e-5
    return Case(
        detect,
        functools.partial(model.detect, theirs, setting.tensor(boxes), floor),
        flops=sum(flops_of(predictor.score, predictor.params, view) for view in ours),
        compiled=model.dense_parts(),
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
    pool = jit(functools.partial(roi_pool, stride=8))
    return Case(
        lambda: pool(features, boxes), lambda _: ops.roi_pool(maps, rois, 7, 1 / 8), _channels_last
    )


def _roi_align(setting: Setting, backward: bool) -> Case:
    features, boxes, maps, rois = _pooling_inputs(setting, 16, 1024, setting.proposals // 4 + 12)
    pool = functools.partial(roi_align, stride=16, bins=14)
    ours = jit(jax.grad(lambda *x: (pool(*x) ** 2).sum()) if backward else pool)
    maps.requires_grad_(backward)

    def baseline(_: bool) -> torch.Tensor:
        pooled = ops.roi_align(maps, rois, 14, 1 / 16, sampling_ratio=0, aligned=True)
        return torch.autograd.grad(pooled.square().sum(), maps)[0] if backward else pooled

    return Case(
        lambda: ours(features, boxes), baseline, _channels_last, flops_of(ours, features, boxes)
    )


def nms_per_class(setting: Setting) -> Case:
    rng = np.random.default_rng(0)
    boxes = random_boxes(rng, setting.proposals, setting.size)
    # As from a trained model: most scores are tiny, and the high ones crowd around a few objects.
    closeness = ops.box_iou(torch.tensor(boxes), torch.tensor(boxes[:_CLASSES])).numpy()
    scores = np.exp(8 * closeness + rng.normal(-11, 1.5, closeness.shape)).astype(np.float32)
    arrays = jax.device_put(
        (boxes[:, None], scores, np.ones(len(boxes), bool), np.array(setting.size))
    )
    ours = jit(functools.partial(detect, score_threshold=1e-5, nms_threshold=0.3, limit=100))
    tensors = setting.tensor(boxes), setting.tensor(scores)
    return Case(lambda: ours(*arrays).scores, lambda _: torch_dance.select(*tensors, 1e-5))


_CASES: dict[str, Callable[[Setting], Case]] = {
    "dance_train": dance_train,
    "dance_infer": dance_infer,
    "dance_infer_tta": functools.partial(dance_infer, tta=True),
    "dance_onnx": dance_onnx,
    "roi_pool": roi_pool_forward,
    "roi_align": functools.partial(_roi_align, backward=False),
    "roi_align_backward": functools.partial(_roi_align, backward=True),
    "nms": nms_per_class,
}
CASES = {
    name: lambda setting, case=case: case(setting.or_else((688, 917), (2, 8)))
    for name, case in _CASES.items()
}
