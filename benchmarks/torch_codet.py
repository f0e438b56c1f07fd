"""CoDet with ResNet-50 C4 in plain PyTorch and torchvision: the baseline for its timings.

It skips what the authors' caption steps throw away, folds the frozen norms into the convolutions,
runs channels-last and has a fused optimiser. Like the authors', it pools all 14x14 bins of res4.
`run.py` checks that it computes what our model computes.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision import ops

from benchmarks.torch_dance import linear

_bce = F.binary_cross_entropy_with_logits


class Truth(NamedTuple):
    """An image's objects, and the random numbers that rank its anchors and its regions."""

    boxes: Tensor
    labels: Tensor
    anchor_luck: Tensor
    region_luck: Tensor


class Conv(nn.Module):
    def __init__(self, layer: dict, norm: dict | None, stride: int = 1) -> None:
        super().__init__()
        self.stride, self.scaled = stride, norm is not None
        self.weight = nn.Parameter(torch.tensor(layer["kernel"].transpose(3, 2, 0, 1)))
        self.bias = nn.Parameter(torch.tensor((norm or layer)["bias"]), requires_grad=not norm)
        self.register_buffer("scale", norm and torch.tensor(norm["scale"])[:, None, None, None])

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight * self.scale if self.scaled else self.weight
        return F.conv2d(x, weight, self.bias, self.stride, weight.shape[2] // 2)


class Bottleneck(nn.Module):
    def __init__(self, layers: dict, norms: dict, index: int, stride: int) -> None:
        super().__init__()

        def conv(name: str, stride: int = 1) -> Conv:
            return Conv(layers[f"{index}_{name}"], norms[f"{index}_{name}"], stride)

        first = conv("conv1", 1 if index else stride)
        self.path = nn.Sequential(first, nn.ReLU(True), conv("conv2"), nn.ReLU(True), conv("conv3"))
        self.shortcut = nn.Identity() if index else conv("shortcut", stride)

    def forward(self, x: Tensor) -> Tensor:
        return self.path(x).add_(self.shortcut(x)).relu_()


class Codet(nn.Module):
    """Built from our parameters in MSRA's layout, so that both sides run the same weights."""

    def __init__(self, params: dict[str, Any], anchors: Callable[[int, int], Any]) -> None:
        super().__init__()
        constants, self._make_anchors, self._anchors = params["constants"], anchors, {}

        def stage(part: str, name: str) -> nn.Module:
            layers, stride = params[part][name], 1 if name == "res2" else 2
            norms = constants[part][name]
            return nn.Sequential(
                *(Bottleneck(layers, norms, i, stride) for i in range(len(layers) // 3))
            )

        stem = Conv(params["backbone"]["stem_msra"], constants["backbone"]["stem_msra"], 2)
        self.fixed = nn.Sequential(
            stem, nn.ReLU(True), nn.MaxPool2d(3, 2, 1), stage("backbone", "res2")
        )
        self.fixed.requires_grad_(False)
        self.backbone = nn.Sequential(stage("backbone", "res3"), stage("backbone", "res4"))
        self.res5, self.rpn = stage("region_head", "res5"), Conv(params["rpn"]["conv"], None)
        dense = params["predictor"] | params["discovery"] | params["rpn"]
        self.dense = nn.ModuleDict({k: linear(v) for k, v in dense.items() if k != "conv"})
        for name in ("classes", "concepts", "boxed"):
            self.register_buffer(name, torch.tensor(constants[name]))
        self.register_buffer("mean", torch.tensor([103.53, 116.28, 123.675]))
        self.to(memory_format=torch.channels_last)

    def dense_parts(self) -> list[nn.Module]:
        return [self.fixed, self.backbone, self.res5]

    def features(self, pixels: Tensor) -> Tensor:
        return self.backbone(self.fixed((pixels.flip(3) - self.mean).permute(0, 3, 1, 2)))

    def anchors(self, maps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The anchors, and each image's logits and deltas."""
        if maps.shape[2:] not in self._anchors:
            boxes = np.array(self._make_anchors(*maps.shape[2:]))
            self._anchors[maps.shape[2:]] = torch.tensor(boxes, device=maps.device)
        x = self.rpn(maps).relu_().permute(0, 2, 3, 1)
        logits, deltas = self.dense.logits(x).flatten(1), self.dense.deltas(x)
        return self._anchors[maps.shape[2:]], logits.float(), deltas.reshape(len(x), -1, 4).float()

    def describe(self, maps: Tensor, boxes: list[Tensor]) -> Tensor:
        pooled = ops.roi_align(maps.float(), boxes, 14, 1 / 16, sampling_ratio=0, aligned=True)
        return self.res5(pooled.contiguous(memory_format=torch.channels_last)).mean((2, 3))

    def predict(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits = 50 * F.normalize(self.dense.embedding(x)) @ self.classes.T
        return logits.float(), self.dense.box2(self.dense.box1(x).relu_()).float()

    def box_loss(self, pixels: Tensor, truths: Sequence[Truth]) -> Tensor:
        """The loss of one block of images."""
        maps = self.features(pixels)
        anchors, logits, deltas = self.anchors(maps)
        total, sampled = 0, []
        for truth, own_logits, own_deltas in zip(truths, logits, deltas, strict=True):
            iou = ops.box_iou(anchors, truth.boxes)
            highest, nearest = iou.max(1)
            positive = (highest >= 0.7) | (iou > iou.amax(0) * 0.9999).any(1)
            on, index = _sample(truth.anchor_luck, positive, ~positive & (highest < 0.3), 256, 128)
            targets = _encode(anchors[on], truth.boxes[nearest[on]], 1, 1)
            loss = _bce(own_logits[index], positive[index].float(), reduction="sum")
            total += (loss + (own_deltas[on] - targets).abs().sum()) / 256 / len(truths)

            boxes = _propose(anchors, own_logits, own_deltas, pixels.shape[1:3], 12_000, 2000)
            luck = torch.cat([truth.region_luck[: len(boxes)], truth.region_luck[2000:]])
            boxes = torch.cat([boxes, truth.boxes])
            highest, nearest = ops.box_iou(boxes, truth.boxes).max(1)
            _, index = _sample(luck, highest >= 0.5, highest < 0.5, 512, 128)
            labels = torch.where(highest >= 0.5, truth.labels[nearest], -1)
            sampled.append((boxes[index], truth.boxes[nearest[index]], labels[index]))
        logits, deltas = self.predict(self.describe(maps, [each[0] for each in sampled]))
        boxes, targets, labels = map(torch.cat, zip(*sampled, strict=True))
        on, wanted = labels >= 0, F.one_hot(labels + 1, len(self.classes) + 1)[:, 1:].float()
        error = (deltas[on] - _encode(boxes[on], targets[on], 10, 5)).abs().sum()
        return total + (_bce(logits, wanted, self.boxed, reduction="sum") + error) / len(labels)

    def caption_loss(self, pixels: Tensor, concept: Tensor, captions: Tensor) -> Tensor:
        """The loss of one block of images, in groups of two."""
        maps, (count, height, width, _) = self.features(pixels), pixels.shape
        with torch.no_grad():
            anchors, *outputs = self.anchors(maps)
        whole = anchors.new_tensor([[0, 0, width, height]])
        boxes = [
            _propose(anchors, *own, (height, width), 12_000, 32)
            for own in zip(*outputs, strict=True)
        ]
        z = self.dense.embedding(self.describe(maps, [torch.cat([each, whole]) for each in boxes]))
        z = z.float().reshape(count, 33, -1)
        regions, text = F.normalize(z[:, :-1], dim=2), self.concepts[concept].abs()
        others = regions.unflatten(0, (-1, 2)).flip(1).flatten(0, 1)
        alike = (regions * (text / text.mean(1, keepdim=True))[:, None]) @ others.mT
        shares = self.dense.fc2(self.dense.fc1(alike).relu()).softmax(1)
        logits = 50 * F.normalize((shares * z[:, :-1]).sum(1)) @ self.concepts.T
        words = _bce(logits, F.one_hot(concept, len(self.concepts)).float(), reduction="sum")
        own = torch.eye(count, device=z.device)
        logits = 50 * F.normalize(z[:, -1]) @ captions.T
        return 0.1 * (words + _bce(logits, own, 0.125 + 0.875 * own, reduction="sum")) / count

    @torch.inference_mode()
    def detect(self, pixels: Tensor, mixed: bool) -> Tensor:
        """The scores of the best 100 detections."""
        with torch.autocast(pixels.device.type, torch.bfloat16, mixed):
            maps, size = self.features(pixels), pixels.shape[1:3]
            anchors, logits, deltas = self.anchors(maps)
            boxes = _propose(anchors, logits[0], deltas[0], size, 6000, 1000)
            logits, deltas = self.predict(self.describe(maps, [boxes]))
        boxes, scores = (
            ops.clip_boxes_to_image(_decode(boxes, deltas, 10, 5), size),
            logits.sigmoid(),
        )
        rows, labels = torch.nonzero(scores > 0.05, as_tuple=True)
        scores = scores[rows, labels]
        return scores[ops.batched_nms(boxes[rows], scores, labels, 0.5)[:100]]


class Trainer:
    def __init__(self, model: Codet, rate: float) -> None:
        self.trained = [p for p in model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.SGD(self.trained, rate, 0.9, weight_decay=1e-4, fused=True)

    def step(self, objective: Callable[[], Tensor], mixed: bool) -> Tensor:
        self.optimizer.zero_grad()
        with torch.autocast(self.trained[0].device.type, torch.bfloat16, mixed):
            loss = objective()
        loss.backward()
        nn.utils.clip_grad_value_(self.trained, 1.0)
        self.optimizer.step()
        return loss.detach()


@torch.no_grad()
def _propose(
    anchors: Tensor, logits: Tensor, deltas: Tensor, size: Any, candidates: int, limit: int
) -> Tensor:
    logits, best = logits.topk(min(candidates, len(logits)))
    boxes = ops.clip_boxes_to_image(_decode(anchors[best], deltas[best], 1, 1), size)
    kept = (boxes[:, 2:] > boxes[:, :2]).all(1)
    return boxes[kept][ops.nms(boxes[kept], logits[kept], 0.7)[:limit]]


def _sample(
    luck: Tensor, positive: Tensor, negative: Tensor, count: int, most: int
) -> tuple[Tensor, Tensor]:
    """The positives drawn, and all that are drawn."""

    def luckiest(mask: Tensor, count: int) -> Tensor:
        index = mask.nonzero()[:, 0]
        return index[luck[index].topk(min(count, len(index))).indices]

    on = luckiest(positive, most)
    return on, torch.cat([on, luckiest(negative, count - len(on))])


def _encode(boxes: Tensor, targets: Tensor, shift: float, scale: float) -> Tensor:
    a, b = (ops.box_convert(each, "xyxy", "cxcywh") for each in (boxes, targets))
    return torch.cat([shift * (b[:, :2] - a[:, :2]) / a[:, 2:], scale * (b / a)[:, 2:].log()], 1)


def _decode(boxes: Tensor, deltas: Tensor, shift: float, scale: float) -> Tensor:
    centre, size = ops.box_convert(boxes, "xyxy", "cxcywh").split(2, 1)
    growth = (deltas[:, 2:] / scale).clamp(max=math.log(1000 / 16)).exp()
    moved = torch.cat([centre + deltas[:, :2] / shift * size, size * growth], 1)
    return ops.box_convert(moved, "cxcywh", "xyxy")
