"""A trace of some steps, for XProf or TensorBoard."""

import logging
import tempfile
from pathlib import Path
from typing import Any

import jax
from jaxtyping import PyTree

from ovwsod_jax import hosts
from ovwsod_jax.files import copy_below

_log = logging.getLogger(__name__)


class Profiler:
    """Traces the first process during those of `steps` that the run takes."""

    def __init__(self, workdir: Path, steps: range) -> None:
        self._workdir, self._steps = workdir, range(0) if hosts.index() else steps
        self._folder: tempfile.TemporaryDirectory | None = None

    def __enter__(self) -> Profiler:
        return self

    def __exit__(self, *_: Any) -> None:
        if self._folder:
            jax.profiler.stop_trace()
            with self._folder as folder:
                copy_below(Path(folder), self._workdir)
            self._folder = None
            _log.info("profile: %s", self._workdir / "plugins" / "profile")

    def before(self, step: int, state: PyTree) -> None:
        if (step in self._steps) == bool(self._folder):
            return
        jax.block_until_ready(state)
        if self._folder:
            self.__exit__()
        else:
            self._folder = tempfile.TemporaryDirectory()
            jax.profiler.start_trace(self._folder.name)
