"""The padded arrays that the model and the losses read."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt32

from ovwsod_jax.data.canvases import pad
from ovwsod_jax.data.images import Size
from ovwsod_jax.data.records import Objects
from ovwsod_jax.ops.boxes import overlap
from ovwsod_jax.ops.polygons import Outline


class View(NamedTuple):
    """What the model sees. A batch has a leading axis on every field.

    Attributes:
      image: uint8 RGB pixels, or the backbone's floating-point map if that was cached.
      size: The true size in pixels. What lies beyond it is padding.
      extent: How far the authors' padding reaches, which the image's block settles.
    """

    image: Shaped[Array, "H W channels"]
    size: Int[Array, " 2"]
    extent: Int[Array, " 2"]


class Truth(NamedTuple):
    """An image's objects, and how many more found no slot.

    Attributes:
      ignored: What overlaps these boxes is not taken for background. Unused slots hold zeros.
    """

    boxes: Float[Array, "G 4"]
    labels: Int[Array, " G"]
    valid: Bool[Array, " G"]
    dropped: Int[Array, ""]
    outlines: Outline | None = None
    ignored: Float[Array, "G 4"] | None = None

    def is_clear(self, boxes: Float[Array, "R 4"], threshold: float) -> Bool[Array, " R"]:
        """Whether each box's IoU with all ignored ones is below `threshold`."""
        if self.ignored is None:
            return jnp.ones(len(boxes), bool)
        return ~overlap(boxes[:, None], self.ignored).at_least(threshold).any(axis=1)


class Boxed(NamedTuple):
    """An image with boxes. Its own `seed` draws its anchors and regions, on whatever device.

    Attributes:
      draws: For the federated loss of each stage, the classes that its block drew, in order.
    """

    view: View
    truth: Truth
    seed: UInt32[Array, ""]
    draws: Int[Array, "S n"] | None = None


class Captioned(NamedTuple):
    """An image with captions.

    Attributes:
      concept: For each stage, one that all images of its group mention.
      counted: For each stage, the concepts that count in the region-word loss.
      caption: The unit embedding of one of its captions, unless the image-text loss is off.
    """

    view: View
    concept: Int[Array, " S"]
    counted: Bool[Array, "S V"]
    caption: Float[Array, " D"] | None
    seed: UInt32[Array, ""]


class Batch(NamedTuple):
    """Groups lie in consecutive rows. The box-supervised stage has no `captioned` images."""

    boxed: Boxed
    captioned: Captioned | None = None


def make_view(image: np.ndarray, size: Size, extent: Sequence[int], canvas: Sequence[int]) -> View:
    fields: list[Any] = [pad(image, canvas), np.array(size, np.int32), np.array(extent, np.int32)]
    return View(*fields)


def usable(objects: Objects, size: Size) -> Objects:
    """The objects to train on: clipped to the image, not empty, and not crowds or difficult.

    Where masks were read, an object also needs one.
    """
    boxes = objects.boxes.clip(0, size[::-1] * 2)
    kept = (boxes[:, 2:] - boxes[:, :2] > 1e-3).all(axis=1) & ~objects.difficult
    if objects.masks is not None:
        kept &= np.array([bool(mask) for mask in objects.masks], bool)
    return objects._replace(boxes=boxes).take(np.flatnonzero(kept))


def make_truth(
    boxes: np.ndarray,
    labels: Sequence[int],
    slots: int,
    outlines: Outline | None = None,
    ignored: np.ndarray | None = None,
) -> Truth:
    """If there are too many objects, the first ones are kept."""
    fields: list[Any] = [
        pad(boxes[:slots].astype(np.float32), [slots]),
        pad(np.array(labels[:slots], np.int32), [slots]),
        np.arange(slots) < len(boxes),
        np.int32(max(len(boxes) - slots, 0)),
        outlines and jax.tree.map(lambda x: pad(x[:slots], [slots]), outlines),
        None if ignored is None else pad(ignored[:slots].astype(np.float32), [slots]),
    ]
    return Truth(*fields)
