"""metrics.jsonl, TensorBoard events beside it, and a line on the terminal."""

import contextlib
import json
import logging
import tempfile
import time
from pathlib import Path
from typing import Any

from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog

from ovwsod_jax.files import copy_below, in_bucket, replacing

_NAME = "metrics.jsonl"
_UPLOAD_SECONDS = 60
_log = logging.getLogger(__name__)


class MetricLog:
    """Continues after step `done`, forgetting what an interrupted run logged beyond it.

    A bucket's objects cannot grow, so there the files are kept locally and uploaded now and then.
    """

    def __init__(self, workdir: Path, done: int, steps: int) -> None:
        old = workdir / _NAME
        lines = old.read_text().splitlines(keepends=True) if old.exists() else []
        kept = [line for line in lines if line.endswith("\n") and json.loads(line)["step"] <= done]
        self._workdir, self._steps, self._uploaded = workdir, steps, time.monotonic()
        self._open, self._folder = contextlib.ExitStack(), workdir
        if in_bucket(workdir):
            self._folder = Path(self._open.enter_context(tempfile.TemporaryDirectory()))
            self._open.callback(copy_below, self._folder, workdir)
        with replacing(self._folder / _NAME) as temporary:
            temporary.write_text("".join(kept))
        self._file = self._open.enter_context((self._folder / _NAME).open("a", buffering=1))
        # An absolute path, since tensorboardX takes the text before a colon for a cloud service.
        # Its SummaryWriter would write in a thread, and hang once a full disk had ended that.
        events = EventsWriter(str(self._folder.absolute() / "events"))
        self._events = self._open.enter_context(contextlib.closing(events))
        self._event(done + 1, session_log=SessionLog(status=SessionLog.START))

    def __enter__(self) -> MetricLog:
        return self

    def __exit__(self, *_: Any) -> None:
        self._open.close()

    def write(self, step: int, values: dict[str, float], saving: bool) -> None:
        """When `saving`, the line is stored before this returns."""
        self._file.write(json.dumps({"step": step} | values) + "\n")
        for name, value in values.items():
            self._event(step, summary=summary.scalar(name, value))
        self._events.flush()
        if in_bucket(self._workdir) and (
            saving or time.monotonic() > self._uploaded + _UPLOAD_SECONDS
        ):
            copy_below(self._folder, self._workdir)
            self._uploaded = time.monotonic()
        _log.info(
            "step %d/%d  loss %.4f  rate %.2g  %.3g images/s  %.0f%% waiting for input",
            step,
            self._steps,
            *(values[name] for name in ("loss", "rate", "images_per_second")),
            100 * values["input_wait"],
        )

    def _event(self, step: int, **content: Any) -> None:
        self._events.write_event(Event(wall_time=time.time(), step=step, **content))
