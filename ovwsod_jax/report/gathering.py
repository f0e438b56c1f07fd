"""Gathers what the report shows, and writes it."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from jax.sharding import Mesh

from ovwsod_jax.data.records import Dataset, Found
from ovwsod_jax.engine.method import Method
from ovwsod_jax.evaluation import scoring
from ovwsod_jax.files import write_text
from ovwsod_jax.nets.weights import Params
from ovwsod_jax.report import cases, page
from ovwsod_jax.workdir import Run

_BY_BOXES = (
    "Detections are from the evaluation set. Blue ones are right, red ones wrong, and yellow boxes "
    "are the truth."
)
_BY_TAGS = (
    "Detections are from {}, and are judged by the tags alone. A red one is in an image without "
    "that tag: an error, or a tag that is missing."
)


class Evaluation(NamedTuple):
    """`found` belongs to the "eval" split, and `located` to the tagged training images."""

    scores: dict[str, float]
    found: Sequence[Found]
    classes: Sequence[str]
    located: Sequence[Found] | None = None


def write_report(
    workdir: Path,
    run: Run,
    method: Method,
    params: Params,
    mesh: Mesh,
    splits: Mapping[str, Dataset],
    evaluation: Evaluation | None,
) -> None:
    config = run.config
    # A trial of a few steps should not wait longer for its report than it trained.
    images = min(config.eval.report_images, -(-config.train.steps * config.train.batch_size // 4))
    explanation = method.explain(params, mesh, images, detect=not evaluation)
    scores, judged, shown = evaluation.scores if evaluation else {}, _BY_BOXES, {}
    if evaluation and splits["eval"].read_objects:
        shown = cases.by_boxes(splits["eval"], evaluation.found, evaluation.classes)
    elif evaluation:
        judged = _BY_TAGS.format("the evaluation set")
        shown = cases.by_tags(splits["eval"].records, evaluation.found, evaluation.classes)
    elif explanation.found:
        judged, (records, found) = (
            _BY_TAGS.format("a few training images"),
            zip(*explanation.found, strict=True),
        )
        shown = cases.by_tags(records, found, run.classes)

    log = workdir / "metrics.jsonl"
    lines = list(map(json.loads, log.read_text().splitlines())) if log.exists() else []
    title = f"{workdir.name}: {config.method}, {config.train.steps:,} steps"
    headlines = {name: scores[name] for name in scoring.HEADLINES if name in scores}
    report = page.Report(
        title, run.classes, splits, lines, headlines, scores, explanation, judged, shown
    )
    write_text(workdir / "report.html", page.html(report))
    print(f"report: {workdir / 'report.html'}")
