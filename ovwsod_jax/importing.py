"""The `import` command: one of the authors' files becomes a work directory."""

import functools
import logging
import shutil
from pathlib import Path

from ml_collections import ConfigDict

from ovwsod_jax import settings
from ovwsod_jax import workdir as runs
from ovwsod_jax.engine import checkpoints, optimizer
from ovwsod_jax.engine.method import Imported
from ovwsod_jax.engine.step import State
from ovwsod_jax.errors import UserError
from ovwsod_jax.files import absolute, replacing
from ovwsod_jax.nets.weights import Tensors

_log = logging.getLogger(__name__)


def run(config: ConfigDict, checkpoint: Path, workdir: Path, names: Path | None = None) -> None:
    """A detector becomes a finished run. Pretrained weights become a run that has yet to start."""
    if not checkpoint.is_file():
        raise UserError(f"there is no file {checkpoint}")
    taken = functools.partial(checkpoints.any_in, workdir)
    if taken():
        raise UserError(f"{workdir} already holds a model. Use a new --workdir")
    convert = settings.module_of(config.method, "importing").convert
    imported: Imported = convert(config, Tensors(str(checkpoint)), names)
    params, classes, base_classes = imported
    copy = absolute(workdir) / f"pretrained{checkpoint.suffix}"
    config.model.weights = "" if classes else str(copy)
    config.eval.corloc = False
    with runs.claim(workdir, runs.Run(config, classes or (), runs.IMPORTED, base_classes), taken):
        if not classes:
            with replacing(copy) as temporary:
                shutil.copyfile(checkpoint, temporary)
            print(f"these are pretrained weights; train from them with {runs.start_flags(config)}")
            return
        trained, frozen = optimizer.split(params, tuple(config.model.frozen))
        with checkpoints.Writer(workdir) as writer:
            writer.save_frozen(frozen)
            writer.save(config.train.steps, State(trained, None))
    if not names:
        _log.warning(
            "its classes are taken to be %s to %s; --classes names them", classes[0], classes[-1]
        )
    print(f"{workdir} holds the detector, with {len(classes)} classes, ready for eval and predict")
