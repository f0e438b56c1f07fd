"""Writes the ONNX file, once it has been seen to agree with JAX."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from ovwsod_jax.data import painting
from ovwsod_jax.data.images import Pixels, read_image, resize, scaled_size
from ovwsod_jax.detector import Detector, JaxModel
from ovwsod_jax.engine import method as methods
from ovwsod_jax.errors import UserError
from ovwsod_jax.exporting.agreement import Tolerance, compare
from ovwsod_jax.files import copy, replacing
from ovwsod_jax.serving.runtime import OnnxModel, onnxruntime
from ovwsod_jax.trained import Trained

TOLERANCES = {
    "float32": Tolerance(0.5, 0, 1e-3),
    "float16": Tolerance(1, 0.02, 0.02),
    "int8": Tolerance(2, 0.15, 0.15),
}
# Rounding can tip a near tie in NMS, which changes a detection outright.
_LEAST_MATCHED = {"float32": 0.9, "float16": 0.8, "int8": 0.7}
_SIZES = ((375, 500), (640, 427))
_log = logging.getLogger(__name__)


def run(
    model: Trained,
    out: Path,
    precision: str = "float32",
    vocabulary: Sequence[str] | None = None,
    open_vocabulary: bool = False,
    images: Sequence[Path] = (),
) -> None:
    """It is checked on two drawn scenes, and on `images`."""
    if out.suffix.lower() != ".onnx" or out.is_dir():
        raise UserError(f"--out needs the name of an .onnx file, not {out}")
    onnxruntime()
    config, classes, params = (
        ConfigDict(model.run.config.to_dict()),
        model.run.classes,
        model.params,
    )
    config.precision = "float32"
    if config.eval.get("tta"):
        _log.info("the file detects in one view, as with --config.eval.tta=false")
        config.eval.tta = False
    reference = Detector(JaxModel(Trained(model.run._replace(config=config), params)))
    drawn = (painting.scene(np.random.default_rng(i), painting.KINDS)[0] for i in range(2))
    pictures = [*map(resize, map(np.asarray, drawn), _SIZES, strict=True), *map(read_image, images)]

    config = ConfigDict(
        config.to_dict() | ({"precision": precision} if precision == "float16" else {})
    )
    method = methods.create(config, classes)
    if vocabulary:
        params = method.with_classes(params, method.embed(params, vocabulary))
    servable = method.servable(params, open_vocabulary)
    # Pillow and onnxruntime round a few resized pixels differently, so neither is left to resize.
    pictures = [at_scale(picture, servable) for picture in pictures]
    expected = reference(pictures, vocabulary)
    with tempfile.TemporaryDirectory() as scratch:
        _write(servable, vocabulary or classes, precision, file := Path(scratch) / "model.onnx")
        count, matched, pixels, score = compare(
            Detector(OnnxModel(file, "cpu"))(pictures), expected, TOLERANCES[precision]
        )
        print(
            f"onnxruntime against JAX on {len(pictures)} images: {matched} of their {count} "
            f"detections agree, to {pixels:.2g} px and {score:.1g} in score"
        )
        if matched < _LEAST_MATCHED[precision] * count:
            hint = "" if precision == "float32" else f"; this model does not bear {precision}"
            raise UserError(f"onnxruntime and JAX disagree, so nothing was written{hint}")
        if not count:
            _log.warning("neither found anything; name some photographs after the flags to test on")
        with replacing(out) as temporary:
            copy(file, temporary)
        print(f"{out}: {file.stat().st_size / 1e6:.0f} MB, {len(vocabulary or classes)} classes")


def at_scale(image: Pixels, servable: methods.Servable) -> Pixels:
    return resize(image, scaled_size(image.shape[:2], *servable.sides, servable.multiple))


def _write(servable: methods.Servable, classes: Sequence[str], precision: str, file: Path) -> None:
    from ovwsod_jax.exporting import graph

    logging.disable(logging.WARNING)  # The converters' advice is not for our users.
    try:
        model = graph.build(servable, classes)
        model = graph.quantised(model) if precision == "int8" else model
    finally:
        logging.disable(logging.NOTSET)
    file.write_bytes(model.SerializeToString())
