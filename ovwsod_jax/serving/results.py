"""What a `Detector` gives for one image."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int
from PIL import Image

from ovwsod_jax.data.images import read_image
from ovwsod_jax.data.masks import Runs, to_pixels
from ovwsod_jax.data.records import Found, Record
from ovwsod_jax.serving import drawing


@dataclass(frozen=True, eq=False)
class Result:
    """Detections by falling score, in pixels of the upright original.

    Attributes:
      boxes: Each is (x1, y1, x2, y2).
      labels: Indices into `classes`.
      masks: COCO's run lengths, if the model finds masks.
    """

    boxes: Float[np.ndarray, "D 4"]
    scores: Float[np.ndarray, " D"]
    labels: Int[np.ndarray, " D"]
    masks: Sequence[Runs] | None = field(repr=False)
    classes: Sequence[str] = field(repr=False)
    record: Record = field(repr=False)

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def found(self) -> Found:
        return Found(self.boxes, self.scores, self.labels, self.masks)

    @property
    def names(self) -> list[str]:
        return [self.classes[label] for label in self.labels]

    def mask(self, i: int) -> Bool[np.ndarray, "H W"]:
        if self.masks is None:
            raise ValueError("this model finds no masks")
        return to_pixels(self.masks[i])

    def above(self, threshold: float) -> Result:
        """Those that score at least `threshold`."""
        count = int(np.sum(self.scores >= threshold))
        own = self.boxes[:count], self.scores[:count], self.labels[:count]
        return Result(*own, self.masks and self.masks[:count], self.classes, self.record)

    def draw(self, threshold: float = drawing.THRESHOLD) -> Image.Image:
        return drawing.draw(read_image(self.record.image), self.found, self.classes, threshold)

    def to_coco(
        self, image_id: int | str, category_ids: Mapping[str, int] | None = None
    ) -> list[dict[str, Any]]:
        """Rows of a COCO results file. Without `category_ids` by name, classes count from 1."""
        ids = category_ids or {name: i for i, name in enumerate(self.classes, 1)}
        rows = zip(self.names, self.boxes.tolist(), self.scores.tolist(), strict=True)
        return [
            {"image_id": image_id, "category_id": ids[name], "bbox": [x, y, x2 - x, y2 - y]}
            | {"score": score}
            | ({"segmentation": self.masks[i]} if self.masks else {})
            for i, (name, (x, y, x2, y2), score) in enumerate(rows)
        ]
