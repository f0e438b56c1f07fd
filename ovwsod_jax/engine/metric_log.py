"""metrics.jsonl, TensorBoard events beside it, and a line on the terminal."""

import json
import logging
from pathlib import Path
from typing import Any

from tensorboardX import SummaryWriter

from ovwsod_jax.files import replacing

_log = logging.getLogger(__name__)


class MetricLog:
    """Continues after step `done`, forgetting what an interrupted run logged beyond it."""

    def __init__(self, workdir: Path, done: int, steps: int) -> None:
        path = workdir / "metrics.jsonl"
        lines = path.read_text().splitlines(keepends=True) if path.exists() else []
        kept = [line for line in lines if line.endswith("\n") and json.loads(line)["step"] <= done]
        with replacing(path) as temporary:
            temporary.write_text("".join(kept))
        self._file = path.open("a", buffering=1)
        # An absolute path, since tensorboardX takes the text before a colon for a cloud service.
        self._events = SummaryWriter(str(workdir.absolute()), purge_step=done + 1, flush_secs=10)
        self._steps = steps

    def __enter__(self) -> "MetricLog":
        return self

    def __exit__(self, *_: Any) -> None:
        self._file.close()
        self._events.close()

    def write(self, step: int, values: dict[str, float]) -> None:
        self._file.write(json.dumps({"step": step} | values) + "\n")
        for name, value in values.items():
            self._events.add_scalar(name, value, step)
        shown = (values[name] for name in ("loss", "rate", "images_per_second"))
        _log.info("step %d/%d  loss %.4f  rate %.2g  %.3g images/s", step, self._steps, *shown)
