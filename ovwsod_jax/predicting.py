"""The `predict` command."""

import logging
from collections.abc import Sequence
from pathlib import Path

from ovwsod_jax.data.folders import find_images
from ovwsod_jax.data.images import verify
from ovwsod_jax.data.records import Record
from ovwsod_jax.detector import Detector
from ovwsod_jax.errors import UserError
from ovwsod_jax.serving import labels, outputs

_log = logging.getLogger(__name__)


def run(
    detector: Detector,
    inputs: Sequence[Path],
    out: Path,
    threshold: float,
    vocabulary: Sequence[str] | None = None,
    formats: Sequence[str] = (),
) -> None:
    """Writes detections.json and pictures. Unreadable images are reported after the rest."""
    records, unread = [], 0
    for path in find_images(inputs):
        try:
            verify(path)
            records.append(Record.of(path.stem, path))
        except UserError as error:
            _log.warning("%s", error)
            unread += 1
    if records:
        if "yolo" in formats:
            labels.yolo_names(records)  # A clash is better found before the work.
        out.mkdir(parents=True, exist_ok=True)
        results = detector.detect(records, vocabulary)
        found, classes = [result.found for result in results], results[0].classes
        outputs.write_detections(out / "detections.json", records, found, classes)
        outputs.write_pictures(out, records, found, classes, threshold)
        for name in formats:
            write = labels.write_coco if name == "coco" else labels.write_yolo
            write(out, [result.above(threshold) for result in results])
        written = ", ".join(["detections.json", *(f"{name.upper()} labels" for name in formats)])
        print(f"{written} and {len(records)} pictures are in {out}")
    if unread:
        raise UserError(f"{unread} of {unread + len(records)} images could not be read")
