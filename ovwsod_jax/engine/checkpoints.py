"""Orbax checkpoints: the trained state per step, and the frozen parameters once."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from jaxtyping import PyTree

from ovwsod_jax import hosts
from ovwsod_jax.engine.optimizer import merge
from ovwsod_jax.engine.step import State
from ovwsod_jax.errors import UserError, first_line
from ovwsod_jax.files import absolute, listed
from ovwsod_jax.nets.weights import Params

_KEPT = 2


def latest_step(workdir: Path) -> int | None:
    """The last step saved whole. An unfinished save has another name, or in a bucket no seal."""
    steps = (path for path in listed(workdir / "checkpoints") if path.name.isdecimal())
    return max((int(p.name) for p in steps if ocp.step.is_path_finalized(p)), default=None)


def needed_step(workdir: Path) -> int:
    """The latest, as all processes see it. There must be one."""
    step = hosts.first(lambda: latest_step(workdir))
    if step is None:
        raise UserError(f"{workdir} has no checkpoint yet")
    return step


def any_in(workdir: Path) -> bool:
    return latest_step(workdir) is not None


class Writer:
    """Saves in the background. Leaving the `with` block waits for the last save."""

    def __init__(self, workdir: Path) -> None:
        self._workdir = absolute(workdir)
        options = ocp.CheckpointManagerOptions(max_to_keep=_KEPT, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(self._workdir / "checkpoints", options=options)

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, failure: type | None, *_: Any) -> None:
        # Whatever already went wrong is the better message.
        with contextlib.suppress(UserError) if failure else contextlib.nullcontext():
            self._saving(self._manager.close)

    def save_frozen(self, frozen: Params) -> None:
        path = epath.Path(self._workdir / "frozen")
        hosts.first(lambda: path.rmtree(missing_ok=True))  # Left by a run that saved no step.
        if frozen:
            self._saving(ocp.Checkpointer(ocp.StandardCheckpointHandler()).save, path, frozen)

    def save(self, step: int, state: State) -> None:
        """An imported model has no optimiser state."""
        parts = state._asdict().items()
        items = {name: ocp.args.StandardSave(tree) for name, tree in parts if tree is not None}
        self._saving(self._manager.save, step, args=ocp.args.Composite(**items), force=True)

    def _saving(self, function: Callable, *arguments: Any, **options: Any) -> None:
        try:
            function(*arguments, **options)
        except Exception as error:  # Orbax and TensorStore have no one type for storage errors.
            raise UserError(
                f"cannot save in {self._workdir}: {first_line(error)}. Earlier checkpoints are kept"
            ) from error


def restore_params(workdir: Path, step: int) -> Params:
    """All parameters, trained and frozen, as NumPy arrays, whatever mesh saved them."""
    frozen = workdir / "frozen"
    trained = _restore(workdir / "checkpoints" / str(step) / "params")
    return merge(trained, _restore(frozen) if frozen.exists() else {})


def restore_optimizer(workdir: Path, step: int, like: PyTree) -> PyTree:
    return _restore(workdir / "checkpoints" / str(step) / "optimizer", like)


def _restore(path: Path, like: PyTree = None) -> PyTree:
    try:
        with ocp.PyTreeCheckpointer() as checkpointer:
            tree = like or checkpointer.handler.metadata(epath.Path(absolute(path))).tree
            as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree)
            return checkpointer.restore(absolute(path), item=like, restore_args=as_numpy)
    except Exception as error:  # Orbax wraps storage errors in a bare Exception.
        raise UserError(f"cannot read the checkpoint {path}: {first_line(error)}") from error
