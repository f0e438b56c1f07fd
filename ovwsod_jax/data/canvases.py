"""A few padded shapes for many ragged ones, since each shape costs a compilation."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jaxtyping import Float, Int, PyTree

Cost = Callable[[Int[np.ndarray, "N D"]], Float[np.ndarray, " N"]]

_MOST_CANDIDATES = 1000


def pad(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Pads the leading axes with zeros, at their ends."""
    padded = np.zeros((*shape, *array.shape[len(shape) :]), array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded


def stack(items: Sequence[PyTree]) -> PyTree:
    return jax.tree.map(lambda *each: np.stack(each), *items)


def coarse_step(multiple: int) -> int:
    """In pixels, for a backbone whose images have sides of this `multiple`."""
    return 8 * multiple if multiple > 1 else 64


class Canvases:
    """At most `limit` shapes, chosen so that the `needs`, padded to them, cost little.

    A shape is (height, width, ...), each a multiple of its step in `steps`. One shape per
    orientation holds every need. Others are then added one by one, the most useful first, for as
    long as each saves more than the share `min_saving` of the whole cost.
    """

    def __init__(
        self,
        needs: Int[np.ndarray, "N D"],
        steps: Sequence[int],
        cost: Cost,
        limit: int,
        min_saving: float,
    ) -> None:
        wide = needs[:, 1] > needs[:, 0]
        needs = -(-needs // steps) * steps
        shapes = [needs[side].max(axis=0) for side in (wide, ~wide) if side.any()]
        needs, counts = np.unique(needs, axis=0, return_counts=True)
        # Each need is a candidate, as it is and with room for the most of everything else.
        roomy = np.concatenate([needs[:, :2], needs[:, 2:] * 0 + needs[:, 2:].max(axis=0)], axis=1)
        candidates = np.unique(np.concatenate([needs, roomy]), axis=0)
        candidates = candidates[:: -(-len(candidates) // _MOST_CANDIDATES)]

        def prices(shapes: np.ndarray) -> np.ndarray:
            return np.where((needs <= shapes[:, None]).all(axis=2), cost(shapes)[:, None], np.inf)

        offers, paid = prices(candidates), prices(np.array(shapes)).min(axis=0)
        while len(shapes) < limit:
            savings = np.maximum(paid - offers, 0) @ counts
            best = savings.argmax()
            if savings[best] <= min_saving * (paid @ counts):
                break
            shapes.append(candidates[best])
            paid = np.minimum(paid, offers[best])
        self.shapes = np.array(shapes)[np.argsort(cost(np.array(shapes)), kind="stable")]

    def of(self, images: jax.ShapeDtypeStruct) -> list[jax.ShapeDtypeStruct]:
        """A batch of images, on each shape."""
        count, _, _, channels = images.shape
        return [images.update(shape=(count, *s[:2], channels)) for s in self.shapes.tolist()]

    def fit(self, need: Sequence[int] | np.ndarray) -> tuple[int, ...]:
        """The cheapest shape that holds `need`."""
        return tuple(self.shapes[(self.shapes >= need).all(axis=1)][0].tolist())
