"""For each paper recipe: its padding, its shapes, the speed of its input, and its memory.

    python benchmarks/batches.py VOC2007/ImageSets/Main/trainval.txt instances_train2017.json

Batches are the training loop's own. Only the first images get a selective search, and the others
borrow their proposals. docs/speed.md has the figures.
"""

import argparse
import dataclasses
import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from ovwsod_jax import allocator, settings
from ovwsod_jax.codet import batches as codet
from ovwsod_jax.codet.settings import box_steps
from ovwsod_jax.codet.source import Source
from ovwsod_jax.dance import batches as dance
from ovwsod_jax.dance.prepare import Prepared
from ovwsod_jax.data.proposals import Proposals, propose
from ovwsod_jax.data.records import Dataset, Record
from ovwsod_jax.data.sources import read_dataset
from ovwsod_jax.engine import costs, optimizer, start
from ovwsod_jax.engine import method as methods
from ovwsod_jax.engine.mesh import AXIS
from ovwsod_jax.engine.step import State, make_step
from ovwsod_jax.ops.host_boxes import rescale
from ovwsod_jax.ops.packing import PARTS

_SEARCHED, _STEPS = 24, 60


class Borrowed:
    """In place of the store of proposals."""

    def __init__(self, config: ConfigDict, records: tuple[Record, ...]) -> None:
        search = config.proposals.search.to_dict()
        self._found = [(r.size, propose(r, **search)) for r in records[:_SEARCHED]]

    def __getitem__(self, record: Record) -> dict[str, np.ndarray]:
        size, own = self._found[int(record.digest, 16) % len(self._found)]
        return Proposals.plain(rescale(own.boxes, size, record.size), own.objectness)._asdict()


def tracer(config: ConfigDict, classes: tuple[str, ...]) -> Callable[[Any], jax.stages.Traced]:
    """From a batch to the traced step of one device."""
    config.check.concepts = len(classes) if "concepts" in config.check else 0
    method = methods.create(config, classes)
    trained, frozen = optimizer.split(method.sketch()[0], config.model.frozen)
    transform = optimizer.create(config.optimizer, config.train.steps)
    update = make_step(method.loss, transform, Mesh(np.array(jax.devices()[:1]), (AXIS,)), 0)
    state = State(trained, jax.eval_shape(transform.init, trained))
    return lambda batch: update.trace(state, frozen, batch, 1)


def flops(traced: jax.stages.Traced) -> float:
    return costs.estimate(traced.jaxpr).flops


def drawn(batches: Callable[[int], Any], views: Callable[[Any], list]) -> tuple[list, float]:
    """Some batches without their pixels, and how many images one core loads in a second."""
    found, images, seconds = [], 0, 0.0
    for step in range(_STEPS):
        before = time.process_time()
        batch = batches(step)
        seconds += time.process_time() - before
        images += sum(len(view.image) for view in views(batch))
        found.append(
            jax.tree.map(lambda x: start.shapes_of(x) if x.dtype == np.uint8 else x, batch)
        )
    return found, images / seconds


def share(batch: Any, devices: int) -> Any:
    """The shapes of one device's part."""
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((x.shape[0] // devices, *x.shape[1:]), x.dtype), batch
    )


def taller(rows: Any) -> Any:
    count, height, *rest = rows.view.image.shape
    image = jax.ShapeDtypeStruct((count, 2 * height, *rest), np.uint8)
    return rows._replace(view=rows.view._replace(image=image))


def pixels(view: Any) -> np.ndarray:
    """Those of the canvases, of the images, and of the images with the authors' own padding."""
    return np.array([view.image.size // 3, view.size.prod(1).sum(), view.extent.prod(1).sum()])


def of_dance(config: ConfigDict, dataset: Dataset, devices: int) -> dict[str, Any]:
    store: Any = Borrowed(config, dataset.tagged)
    batches = dance.TrainingBatches(config, Prepared(dataset.tagged, store), dataset.classes)
    found, speed = drawn(batches, lambda batch: [batch.view])
    trace, one = tracer(config, dataset.classes), share(found[0], devices)
    backbone = flops(trace(taller(one))) - (whole := flops(trace(one)))
    per_pixel, per_slot = (
        backbone / (one.view.image.size / 3),
        (whole - backbone) / one.view.valid.size,
    )
    real = np.array([batch.view.valid.reshape(devices, -1).sum(axis=1) for batch in found])
    part = -(-one.view.valid.size // PARTS)
    slots = np.array([(-(-real // part) * part).sum(), real.sum(), real.sum()])
    work = per_pixel * sum(pixels(batch.view) for batch in found) + per_slot * slots
    shapes = batches.shapes(one)
    return {
        "work": work,
        "shapes": len(shapes),
        "speed": speed,
        "largest": shapes[-1:],
        "trace": trace,
    }


def of_codet(config: ConfigDict, dataset: Dataset, devices: int) -> dict[str, Any]:
    """The stage with captions, in which an image's tags stand in for its concepts."""
    config.loss.image_text, config.model.mask_channels, classes = 0.0, 0, dataset.classes
    records = tuple(dataclasses.replace(record, mentions=record.tags) for record in dataset.tagged)
    source = functools.partial(Source, config, records)
    sources, dataset = (
        [source("box"), source("train")],
        dataclasses.replace(dataset, records=records),
    )
    batches = codet.TrainingBatches(
        config,
        codet.BoxedBatches(config, dataset, sources, classes),
        codet.CaptionedBatches(config, source("captions"), classes, None),
    )
    found, speed = drawn(lambda i: batches(box_steps(config) + i), lambda b: [x.view for x in b])
    trace, one = tracer(config, classes), share(found[0], devices)
    whole = flops(trace(one))
    work = np.full(3, whole * devices * len(found))
    for kind, rows in one._asdict().items():
        backbone = flops(trace(one._replace(**{kind: taller(rows)}))) - whole
        seen = sum(pixels(getattr(batch, kind).view) for batch in found)
        work += backbone * (seen / (rows.view.image.size / 3) - devices * len(found))
    stages = batches.shapes(one), batches.shapes(share(batches(0), devices))
    count, largest = sum(map(len, stages)), [shapes[-1] for shapes in stages]
    return {"work": work, "shapes": count, "speed": speed, "largest": largest, "trace": trace}


def main() -> None:
    allocator.keep_freed_memory()
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("voc", help="a VOC list")
    parser.add_argument("coco", help="a COCO instances file")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        voc, coco = (read_dataset(each, Path(cache)) for each in (args.voc, args.coco))
    # The authors' numbers of GPUs.
    for name, measure, dataset, devices in (
        ("dance_voc07", of_dance, voc, 4),
        ("dance_coco17", of_dance, coco, 4),
        ("codet_ovcoco", of_codet, coco, 8),
        ("codet_ovlvis_r50", of_codet, coco, 8),
    ):
        row = measure(settings.load(name, {"model.weights": ""}).unlock(), dataset, devices)
        programs = (row["trace"](batch).lower().compile() for batch in row["largest"])
        memory = max(each.memory_analysis().temp_size_in_bytes for each in programs)
        waste, beyond = 1 - row["work"][1:] / row["work"][0]
        print(
            f"{name}: padding {waste:.1%} of the FLOPs, {beyond:.1%} beyond the authors'; "
            f"{row['shapes']} shapes; {row['speed']:.0f} images/s a core; {memory / 1e9:.1f} GB",
            flush=True,
        )


if __name__ == "__main__":
    main()
