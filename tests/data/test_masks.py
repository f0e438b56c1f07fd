import json

import jax
import numpy as np
import pytest

from ovwsod_jax.data import masks
from ovwsod_jax.data.outlines import outline
from ovwsod_jax.data.sources import read_dataset
from ovwsod_jax.errors import UserError
from ovwsod_jax.ops.polygons import rasterise
from tests.support import write_image

WHOLE = np.float32([0, 0, 28, 28])


def drawn(shapes, slots=64):
    outlines = outline(shapes, np.asarray, slots)
    return np.asarray(jax.jit(jax.vmap(lambda each: rasterise(each, WHOLE, 28)))(outlines))


def test_polygons_are_drawn_as_by_pycocotools():
    """They overlap, cross themselves and leave the box. Only exact ties may round otherwise."""
    rng = np.random.default_rng(0)
    shapes = [list(rng.uniform(-9, 37, (3, 6, 2)).astype("f4").astype(float)) for _ in range(300)]
    theirs = np.array([masks.to_pixels(masks.to_runs(shape, (28, 28))) for shape in shapes])
    assert np.sum(drawn(shapes) != theirs) <= 5


def test_run_lengths_with_a_hole_and_an_island():
    pixels = np.zeros((28, 28), bool)
    pixels[:20, 3:24], pixels[4:16, 8:20], pixels[8:11, 12:15], pixels[24:, 25:] = 1, 0, 1, 1
    counts = np.diff(np.flatnonzero(np.diff(pixels.T.ravel())) + 1, prepend=0, append=28 * 28)
    runs = masks.parse({"size": [28, 28], "counts": counts.tolist()})
    np.testing.assert_array_equal(masks.to_pixels(masks.parse(runs)), pixels)
    np.testing.assert_array_equal(drawn([runs])[0], pixels)
    assert masks.paste(pixels * 1.0, WHOLE, (28, 28)) == runs


def test_a_long_outline_is_simplified():
    turn = np.linspace(0, 2 * np.pi, 2000)
    circle = [14 + 12 * np.c_[np.cos(turn), np.sin(turn)]]
    assert np.mean(drawn([circle], 32) != drawn([circle], 2001)) < 0.02


@pytest.mark.parametrize(
    "broken",
    [[[1, 2, 3]], [[1, 2, 3, 4, 5, None]], "mask.png", {"size": [30, 40], "counts": [5, 9]}],
)
def test_a_broken_mask_is_named_only_if_masks_are_used(tmp_path, broken):
    write_image(tmp_path / "a.jpg")
    row = {"image_id": 1, "category_id": 1, "bbox": [1, 1, 5, 5], "segmentation": broken}
    content = {"images": [{"id": 1, "file_name": "a.jpg"}], "categories": [{"id": 1, "name": "a"}]}
    (tmp_path / "a.json").write_text(json.dumps(content | {"annotations": [row]}))
    dataset = read_dataset(str(tmp_path / "a.json"), tmp_path)
    with pytest.raises(UserError, match="annotation 1"):
        dataset.with_masks()
