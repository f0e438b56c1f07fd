"""The commands `prepare`, `train` and `eval`, from files to files."""

import functools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from jax.sharding import Mesh
from ml_collections import ConfigDict

from ovwsod_jax import hosts
from ovwsod_jax import workdir as runs
from ovwsod_jax.data import pseudo_boxes
from ovwsod_jax.data.records import Dataset, Found, Record
from ovwsod_jax.data.sources import read_dataset
from ovwsod_jax.data.spelling import respelled
from ovwsod_jax.engine import checkpoints, loop
from ovwsod_jax.engine import mesh as meshes
from ovwsod_jax.engine import method as methods
from ovwsod_jax.engine.method import Method
from ovwsod_jax.errors import UserError
from ovwsod_jax.evaluation import scoring, voc
from ovwsod_jax.files import absolute, as_path, write_json
from ovwsod_jax.nets.weights import Params
from ovwsod_jax.report.gathering import Evaluation, write_report
from ovwsod_jax.serving import outputs
from ovwsod_jax.serving.drawing import THRESHOLD

_log = logging.getLogger(__name__)


def prepare(config: ConfigDict, platform: str | None = None) -> None:
    meshes.start(config, platform)
    run, splits = _read_splits(config)
    _prepare(methods.create(config, run.classes), splits)
    _log.info("the derived data is in %s", config.data.cache)


def train(
    config: ConfigDict,
    workdir: Path,
    platform: str | None = None,
    profiled: range = range(0),
    student: ConfigDict | None = None,
) -> dict[str, float]:
    """Prepares what is missing, trains or resumes, evaluates on any `data.eval`, and reports.

    A `student` is then trained in the same way, on the boxes that this run finds.
    """
    mesh = meshes.start(config, platform)
    meshes.check_batch_size(config.train.batch_size, mesh)
    if student:  # Its mistakes should not wait for its teacher.
        meshes.check_batch_size(student.train.batch_size, mesh)
        methods.create(student, ())
    run, splits = _read_splits(config)
    method = methods.create(config, run.classes)
    with runs.claim(workdir, run, functools.partial(checkpoints.any_in, workdir)):
        _prepare(method, splits)
        if not loop.train(method, config, mesh, workdir, profiled):
            step = checkpoints.latest_step(workdir)
            _log.info("stopped by SIGTERM after step %s; the same command continues", step)
            return {}
        params = checkpoints.restore_params(workdir, checkpoints.needed_step(workdir))
        result = _evaluate(method, run, params, mesh, workdir, splits) if "eval" in splits else None
        local = meshes.local(mesh)
        hosts.first(lambda: write_report(workdir, run, method, params, local, splits, result))
        if not student:
            return result.scores if result else {}

        dataset = splits["train"]
        path = pseudo_boxes.path_of(dataset, absolute(workdir))
        if not hosts.first(path.exists):
            found = (result and result.located) or _detect(
                method, params, mesh, dataset.tagged, "train"
            )
            hosts.first(lambda: pseudo_boxes.write(path, dataset, found, run.classes))
    _log.info("second stage: %s learns from %s", workdir / runs.STUDENT, path)
    student.data.train = str(path)
    return train(student, workdir / runs.STUDENT, platform)


def evaluate(
    workdir: Path, overrides: Mapping[str, str], platform: str | None = None
) -> dict[str, float]:
    run = runs.read(workdir, overrides)
    config = run.config
    if not config.data.eval:
        raise UserError("there is nothing to evaluate on; pass --config.data.eval=<a data set>")
    mesh = meshes.start(config, platform)
    params = checkpoints.restore_params(workdir, checkpoints.needed_step(workdir))
    splits = {"eval": _read_eval(run)}
    if config.eval.corloc:
        try:
            training = methods.read(config)
            if training.digest != run.train_digest:
                raise UserError("the training set has changed")
            dataset = training.splits["train"]
            splits |= {"train": dataset} if dataset.read_objects else {}
        except (UserError, OSError) as error:
            _log.warning("no CorLoc: %s", error)
    method = methods.create(config, run.classes)
    _prepare(method, splits)
    return _evaluate(method, run, params, mesh, workdir, splits).scores


def _read_splits(config: ConfigDict) -> tuple[runs.Run, dict[str, Dataset]]:
    if not config.data.train:
        raise UserError("pass the training set as --config.data.train=<a data set>")
    splits, classes, digest, base_classes = methods.read(config)
    run = runs.Run(config, classes, digest, base_classes)
    return run, splits | {"eval": _read_eval(run)} if config.data.eval else splits


def _read_eval(run: runs.Run) -> Dataset:
    source = run.config.data.eval
    dataset = read_dataset(source, as_path(run.config.data.cache))
    dataset = respelled(dataset, run.classes)
    classes = _eval_classes(run, dataset)
    unknown = ", ".join(sorted(set(dataset.classes) - set(classes)))
    if not dataset.read_objects:
        _log.warning("%s has no boxes, so its detections will not be scored", source)
    elif not set(dataset.classes) & set(classes):
        raise UserError(f"{source} has none of the classes {', '.join(classes)}")
    elif unknown:
        _log.warning("not scored, since no training image has them: %s", unknown)
    if dataset.read_objects:
        for record in dataset.records:  # A broken file should stop a run at its start.
            dataset.read_objects(record)
    return dataset


def _eval_classes(run: runs.Run, dataset: Dataset) -> Sequence[str]:
    """A model that takes any words is asked for those of the evaluation set."""
    is_open = run.base_classes is not None
    return dataset.vocabulary if is_open and dataset.read_objects else run.classes


def _prepare(method: Method, splits: dict[str, Dataset]) -> None:
    for split, dataset in splits.items():
        method.prepare(dataset, split)


def _detect(
    method: Method, params: Params, mesh: Mesh, records: Sequence[Record], split: str | None
) -> list[Found]:
    """Each process detects in its share of the images, and all get every result."""

    def detect(own: Sequence[Record]) -> list[Found]:
        found = dict(method.predict(params, meshes.local(mesh), own, split))
        return [found[i] for i in range(len(own))]

    return hosts.joint(detect, records)


def _evaluate(
    method: Method,
    run: runs.Run,
    params: Params,
    mesh: Mesh,
    workdir: Path,
    splits: dict[str, Dataset],
) -> Evaluation:
    settings, dataset, trained_on = run.config.eval, splits["eval"], splits.get("train")
    classes = _eval_classes(run, dataset)
    if run.base_classes is not None:
        params = method.with_classes(params, method.embed(params, classes))
    found, located = _detect(method, params, mesh, dataset.records, "eval"), None
    if settings.corloc and trained_on and trained_on.read_objects:
        located = _detect(method, params, mesh, trained_on.tagged, "train")

    def score() -> dict[str, float]:
        scores = scoring.precision(dataset, found, classes, settings.metric, settings.rounded)
        if dataset.voc_year:
            ids = [record.id for record in dataset.records]
            voc.write_results(workdir, dataset.voc_year, dataset.split, ids, found, classes)
        shown = dataset.records[: settings.pictures]
        outputs.write_pictures(workdir / "pictures", shown, found, classes, THRESHOLD)
        if trained_on and located:
            scores |= scoring.corloc(trained_on, located, classes, settings.rounded)
        scores |= method.inspect(params, meshes.local(mesh), dataset, workdir)
        if run.base_classes:
            scores |= scoring.base_and_novel(scores, run.base_classes)

        write_json(workdir / "eval.json", scores)
        for name in scoring.HEADLINES:
            if name in scores:
                on = trained_on if name == "CorLoc" and trained_on else dataset
                print(f"{on.split} {name}: {scores[name]:.1f}")
        print(f"scores: {workdir / 'eval.json'}")
        if shown:
            print(f"pictures: {workdir / 'pictures'}")
        return scores

    return Evaluation(hosts.first(score), found, classes, located)
