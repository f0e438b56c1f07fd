"""DANCE with VGG16 in plain PyTorch and torchvision: the baseline that timings are set against.

It does no avoidable work: the frozen backbone runs without autograd and channels-last, nothing
is padded, and the optimiser is fused. `run.py` checks that it computes what our model computes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision import ops

_EPSILON = 1e-6


class Image(NamedTuple):
    boxes: Tensor
    tags: Tensor
    cluster_classes: Tensor
    cluster_members: Tensor


class Dance(nn.Module):
    """Built from our parameters, so that both sides run the same weights."""

    def __init__(self, params: dict[str, Any]) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for name, layer in sorted(params["backbone"].items()):
            stage = int(name[3])
            if name.endswith("conv1") and stage > 1:
                layers.append(nn.MaxPool2d(2, 2 if stage < 5 else 1))
            dilation = 2 if stage > 3 else 1
            conv = nn.Conv2d(*layer["kernel"].shape[2:], 3, padding=dilation, dilation=dilation)
            layers += [_filled(conv, layer["kernel"].transpose(3, 2, 0, 1), layer), nn.ReLU(True)]
        self.backbone = nn.Sequential(*layers).to(memory_format=torch.channels_last)
        self.backbone.requires_grad_(False)

        fc1, fc2 = params["box_head"]["fc1"], params["box_head"]["fc2"]
        by_channel = fc1["kernel"].reshape(49, 512, -1).transpose(1, 0, 2).reshape(49 * 512, -1)
        first = linear(fc1 | {"kernel": by_channel})
        self.box_head = nn.Sequential(first, nn.ReLU(True), linear(fc2), nn.ReLU(True))
        heads = params["heads"]
        self.regions = linear(heads["regions"])
        self.classes = nn.ModuleList(linear(heads[f"classes{k}"]) for k in range(len(heads) - 1))
        self.register_buffer("mean", torch.tensor([123.675, 116.28, 103.53]))
        self.register_buffer("deviation", torch.tensor([58.395, 57.12, 57.375]))

    def features(self, pixels: Tensor, boxes: list[Tensor], mixed: bool) -> Tensor:
        with torch.autocast(pixels.device.type, torch.bfloat16, mixed):
            with torch.no_grad():
                maps = self.backbone(((pixels - self.mean) / self.deviation).permute(0, 3, 1, 2))
                pooled = ops.roi_pool(maps.float(), boxes, 7, 1 / 8)
            return self.box_head(pooled.flatten(1)).float()

    def loss(self, pixels: Tensor, images: Sequence[Image], mixed: bool) -> Tensor:
        """The loss of one block of images. Every tag must have a cluster."""
        x = self.features(pixels, [image.boxes for image in images], mixed)
        counts = [len(image.boxes) for image in images]
        log_p = [layer(x).log_softmax(1) for layer in self.classes]
        shares = torch.cat([part.softmax(0) for part in self.regions(x).split(counts)])
        teachers = [log_p[0].exp() * shares, *(each.exp() for each in log_p[1:-1])]
        present = F.pad(torch.stack([image.tags for image in images]), (0, 1), value=True)
        pooled = torch.stack([part.sum(0) for part in teachers[0].split(counts)])
        total = F.binary_cross_entropy(pooled.clamp(_EPSILON, 1 - _EPSILON), present.float())

        absent = torch.cat([(~row).expand(n, -1) for row, n in zip(present, counts, strict=True)])
        for stage, each in enumerate(log_p):
            scores = teachers[stage - 1].detach().split(counts) if stage else [None] * len(images)
            labels, weights = map(
                torch.cat, zip(*map(_assign, images, scores, strict=True), strict=True)
            )
            fit = F.nll_loss(each, labels, ignore_index=-1, reduction="none")
            total = total + (weights * fit).sum() / (labels >= 0).sum()
            chosen = (labels < 0)[:, None] & absent
            surprise = -torch.log1p(-each.exp().clamp(_EPSILON, 1 - _EPSILON))
            total = total + (weights[:, None] * surprise * chosen).sum() / chosen.sum().clamp(min=1)
        return total

    @torch.inference_mode()
    def detect(
        self, views: Sequence[tuple[Tensor, Tensor]], boxes: Tensor, floor: float, mixed: bool
    ) -> Tensor:
        """The scores of the best 100 detections, from each view's pixels and boxes."""
        features = (self.features(pixels, [own], mixed) for pixels, own in views)
        scores = sum(self.classes[-1](x).softmax(1)[:, :-1] for x in features)
        return select(boxes, scores / len(views), floor)

    def dense_parts(self) -> list[nn.Module]:
        return [self.backbone, self.box_head]


def select(boxes: Tensor, scores: Tensor, floor: float) -> Tensor:
    rows, labels = torch.nonzero(scores > floor, as_tuple=True)
    candidates = scores[rows, labels]
    return candidates[ops.batched_nms(boxes[rows], candidates, labels, 0.3)[:100]]


class Trainer:
    def __init__(self, model: Dance, rate: float) -> None:
        self.model = model
        self.trained = [p for p in model.parameters() if p.requires_grad]
        groups = [
            {"params": [p for p in self.trained if p.ndim > 1], "weight_decay": 5e-4},
            {"params": [p for p in self.trained if p.ndim == 1], "lr": 2 * rate},
        ]
        self.optimizer = torch.optim.SGD(groups, rate, momentum=0.9, fused=True)

    def step(self, pixels: Tensor, images: Sequence[Image], mixed: bool) -> Tensor:
        self.optimizer.zero_grad()
        loss = self.model.loss(pixels, images, mixed)
        loss.backward()
        for parameter in self.trained:
            nn.utils.clip_grad_norm_(parameter, 1.0)
        self.optimizer.step()
        return loss.detach()


def _assign(image: Image, scores: Tensor | None) -> tuple[Tensor, Tensor]:
    if scores is None:
        cluster, index = image.cluster_members.nonzero(as_tuple=True)
        classes, weights = image.cluster_classes[cluster], torch.ones_like(index, dtype=torch.float)
    else:
        classes = image.cluster_classes
        weights, index = scores.T[classes].masked_fill(~image.cluster_members, -1).max(1)
    iou, nearest = ops.box_iou(image.boxes, image.boxes[index]).max(1)
    rest = torch.where(iou >= 0.1, len(image.tags), -1)
    return torch.where(iou >= 0.5, classes[nearest], rest), weights[nearest]


def linear(layer: dict[str, np.ndarray]) -> nn.Module:
    return _filled(nn.Linear(*layer["kernel"].shape), layer["kernel"].T, layer)


def _filled(module: nn.Module, weight: np.ndarray, layer: dict[str, np.ndarray]) -> nn.Module:
    module.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(layer["bias"])})
    return module
