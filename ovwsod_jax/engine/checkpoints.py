"""Orbax checkpoints: the trained state per step, and the frozen parameters once."""

import shutil
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from jaxtyping import PyTree

from ovwsod_jax.engine.optimizer import merge
from ovwsod_jax.engine.step import State
from ovwsod_jax.errors import UserError
from ovwsod_jax.nets.weights import Params

_KEPT = 2


def latest_step(workdir: Path) -> int | None:
    """The last step saved whole. An unfinished save has another name, and is not seen."""
    folder = workdir / "checkpoints"
    return max((int(p.name) for p in folder.glob("*") if p.name.isdecimal()), default=None)


class Writer:
    """Saves in the background. Leaving the `with` block waits for the last save."""

    def __init__(self, workdir: Path) -> None:
        self._frozen = workdir.absolute() / "frozen"
        options = ocp.CheckpointManagerOptions(max_to_keep=_KEPT, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(workdir.absolute() / "checkpoints", options=options)

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, *_: Any) -> None:
        self._manager.close()

    def save_frozen(self, frozen: Params) -> None:
        shutil.rmtree(self._frozen, ignore_errors=True)  # Left by a run that saved no step.
        if frozen:
            with ocp.StandardCheckpointer() as checkpointer:
                checkpointer.save(self._frozen, frozen)

    def save(self, step: int, state: State) -> None:
        """An imported model has no optimiser state."""
        parts = state._asdict().items()
        items = {name: ocp.args.StandardSave(tree) for name, tree in parts if tree is not None}
        self._manager.save(step, args=ocp.args.Composite(**items), force=True)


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
            tree = like or checkpointer.handler.metadata(epath.Path(path.absolute())).tree
            as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree)
            return checkpointer.restore(path.absolute(), item=like, restore_args=as_numpy)
    except Exception as error:  # Orbax wraps storage errors in a bare Exception.
        cause = str(error).partition("\n")[0]
        raise UserError(f"cannot read the checkpoint {path}: {cause}") from error
