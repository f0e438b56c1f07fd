"""A work directory's config.json: what the run is, and whether another may continue it."""

import contextlib
import json
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from ovwsod_jax import hosts, lock, settings
from ovwsod_jax.errors import UserError
from ovwsod_jax.files import digest, write_json

FORMAT_VERSION = 1
# In place of the digest of a training set.
IMPORTED = "imported"
# What a bundle has beside its config.json.
BUNDLED = "model.safetensors"
# The work directory of a second stage, inside that of the first.
STUDENT = "student"

_OUTPUTS = "checkpoints frozen metrics.jsonl eval.json results results.tar.gz discovered".split()
_OUTPUTS += ["report.html", "pseudo_boxes.json", "pseudo_boxes.array_record", STUDENT]

# Fields that do not change what is learnt. The training set is compared by its content instead.
_FREE = (
    "data.train",
    "data.eval",
    "data.captions",
    "data.cache",
    "data.threads",
    "eval.",
    "check.",
    "model.remat",
    "proposals.eval_file",
    "concepts.file",
    "concepts.wordnet_folder",
    "text.classes_file",
    "text.concepts_file",
    "train.fsdp",
    "train.accumulation",
    "train.log_every",
    "train.checkpoint_every",
)


class Run(NamedTuple):
    config: ConfigDict
    classes: Sequence[str]
    train_digest: str
    base_classes: Sequence[str] | None = None


@contextlib.contextmanager
def claim(workdir: Path, run: Run, has_checkpoint: Callable[[], bool]) -> Iterator[None]:
    """Holds the directory for `run`, unless that would overwrite another's work."""
    names = hosts.each(lambda: digest([_fixed(run.config), run.train_digest]))
    if len(set(names)) > 1:
        raise UserError("the processes differ in their config or in their training sets")
    with contextlib.ExitStack() as held:

        def enter() -> None:
            held.enter_context(lock.hold(workdir))
            _write(workdir, run, has_checkpoint())

        hosts.first(enter)
        if not all(hosts.each((workdir / "config.json").exists)):
            raise UserError(f"not every host sees {workdir}; use a bucket or a shared disk")
        yield


def _write(workdir: Path, run: Run, has_checkpoint: bool) -> None:
    if not has_checkpoint and (workdir / BUNDLED).exists():
        raise UserError(
            f"{workdir} holds a model. Use a new --workdir, and train.start_workdir to go on"
        )
    if (workdir / "config.json").exists():
        earlier = read(workdir, {})
        if has_checkpoint:
            _check_continues(workdir, earlier, run)
        elif not earlier.classes and run.train_digest != IMPORTED:
            needed = start_flags(earlier.config)
            settings.require(
                needed == start_flags(run.config),
                f"{workdir} holds imported weights; train from them with {needed}",
            )
    elif taken := [name for name in _OUTPUTS if (workdir / name).exists()]:
        raise UserError(f"{workdir} is not a work directory, and its {taken[0]} is in the way")
    store(workdir, run)


def store(folder: Path, run: Run) -> None:
    stored = run._asdict() | {"config": run.config.to_dict()}
    write_json(folder / "config.json", {"format_version": FORMAT_VERSION} | stored)


def start_flags(config: ConfigDict) -> str:
    """The arguments that start a run from the pretrained weights of `config`."""
    names = [name for name in ("weights", "pixels") if name in config.model]
    return shlex.join(f"--config.model.{name}={config.model[name]}" for name in names)


def read(workdir: Path, overrides: Mapping[str, str]) -> Run:
    path = workdir / "config.json"
    if not path.is_file():
        raise UserError(f"{workdir} is not a work directory: it has no config.json")
    try:
        stored = json.loads(path.read_bytes())
        if stored["format_version"] > FORMAT_VERSION:
            raise UserError(f"{workdir} was written by a newer release; upgrade ovwsod_jax")
        config = settings.restore(stored["config"], overrides)
        run = Run(config, stored["classes"], stored["train_digest"], stored.get("base_classes"))
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is not the config of a work directory: {error!r}") from error
    for name in overrides:
        if not name.startswith((*_FREE, "precision")):
            raise UserError(f"{name} was fixed by training, and cannot be changed here")
    return run


def _fixed(config: ConfigDict) -> dict[str, Any]:
    return {k: v for k, v in settings.flatten(config.to_dict()) if not k.startswith(_FREE)}


def _check_continues(workdir: Path, stored: Run, run: Run) -> None:
    if stored.train_digest == IMPORTED:
        raise UserError(
            f"{workdir} holds an imported model, which is finished. Use a new --workdir"
        )
    before = _fixed(stored.config)
    changes = [
        f"{name} was {before.get(name)!r}, not {value!r}"
        for name, value in _fixed(run.config).items()
        if value != before.get(name)
    ]
    if run.train_digest != stored.train_digest:
        changes.append("the training images or their labels differ")
    if changes:
        raise UserError(
            f"{workdir} holds another run: {'; '.join(changes[:3])}. Use a new --workdir, "
            f"or continue that run with --config={workdir / 'config.json'}"
        )
