"""The one training loop."""

import contextlib
import logging
import math
import time
from collections.abc import Iterator
from pathlib import Path

import jax
from flax import traverse_util
from jax.sharding import Mesh
from jaxtyping import PyTree
from ml_collections import ConfigDict

from ovwsod_jax import hosts
from ovwsod_jax.data.parallel import prefetch
from ovwsod_jax.engine import checkpoints, optimizer, preemption
from ovwsod_jax.engine.mesh import layout, place, shard
from ovwsod_jax.engine.method import Batches, Method
from ovwsod_jax.engine.metric_log import MetricLog
from ovwsod_jax.engine.profiler import Profiler
from ovwsod_jax.engine.step import Metrics, State, make_step
from ovwsod_jax.errors import UserError
from ovwsod_jax.nets.weights import Params

# In a stage with this many steps to go, every shape is likely to come up.
_LONG_STAGE = 5000
_log = logging.getLogger(__name__)


def train(
    method: Method, config: ConfigDict, mesh: Mesh, workdir: Path, profiled: range = range(0)
) -> bool:
    """Trains from the latest checkpoint, if there is one. False if SIGTERM stopped it early."""
    settings = config.train
    saved = hosts.first(lambda: checkpoints.latest_step(workdir))
    done = saved or 0
    if done >= settings.steps:
        _log.info("all %d steps are done", done)
        return True
    params, frozen = _starting_point(method, config, workdir, saved)
    params, frozen = place(params, mesh, settings.fsdp), place(frozen, mesh)
    batches, host = method.batches(), (hosts.index(), hosts.count())

    def load(step: int) -> PyTree:
        return shard(batches(step, *host), mesh)

    with (
        preemption.watch() as preempted,
        checkpoints.Writer(workdir) as writer,
        contextlib.nullcontext() if host[0] else MetricLog(workdir, done, settings.steps) as log,
        Profiler(workdir, profiled) as profiler,
        contextlib.closing(
            prefetch(load, range(done, settings.steps), config.data.threads)
        ) as feed,
    ):
        if saved is None:
            writer.save_frozen(frozen)
        end = 0
        for stage in method.stages():
            start, end = end, end + stage.steps
            if end <= max(done, start):
                continue
            transform, rate = optimizer.for_stage(config.optimizer, stage)
            update = make_step(method.loss, transform, mesh, config.seed, settings.fsdp)
            like = jax.eval_shape(transform.init, params)
            if done > start:
                restored = checkpoints.restore_optimizer(workdir, done, like)
                state = State(params, place(restored, mesh, settings.fsdp))
            else:
                init = jax.jit(transform.init, out_shardings=layout(like, mesh, settings.fsdp))
                state = State(params, init(params))

            window = _Window()
            for step in range(max(done, start) + 1, end + 1):
                profiler.before(step, state)
                batch = window.next(feed)
                state, window.metrics[step] = update(state, frozen, batch, step)
                if step == max(done, start) + 1 and end - step >= _LONG_STAGE:
                    _compile_ahead(update, batches, state, frozen, batch)
                stopping = preempted(step)
                saving = stopping or step % settings.checkpoint_every == 0 or step == end
                if not saving and step % settings.log_every:
                    continue
                # The only wait for the device. Each step is checked before any later one is saved.
                values = _mean_if_finite(window.metrics, saved)
                values |= {"rate": float(rate(step - 1 - start))} | window.timings(stage.images)
                window = _Window()
                if log:
                    log.write(step, values, saving)
                if saving:
                    writer.save(step, state)
                    saved = step
                if stopping:
                    return False
            params = state.params
    return True


def _compile_ahead(
    update: jax.stages.Wrapped, batches: Batches, state: State, frozen: Params, batch: PyTree
) -> None:
    """No later step then waits for the compiler, and one that cannot be compiled fails at once."""
    like = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), batch
    )
    shapes = batches.shapes(like)
    _log.info("the first step is under way; compiling for all %d shapes", len(shapes))
    for each in shapes:
        update.lower(state, frozen, each, 1).compile()


class _Window:
    """The steps since the last logged one."""

    def __init__(self) -> None:
        self.metrics: dict[int, Metrics] = {}
        self._start, self._waited = time.perf_counter(), 0.0

    def next(self, feed: Iterator[PyTree]) -> PyTree:
        asked, batch = time.perf_counter(), next(feed)
        self._waited += time.perf_counter() - asked
        return batch

    def timings(self, images: int) -> dict[str, float]:
        seconds = time.perf_counter() - self._start
        speed = len(self.metrics) * images / seconds
        return {"images_per_second": speed, "input_wait": self._waited / seconds}


def _starting_point(
    method: Method, config: ConfigDict, workdir: Path, saved: int | None
) -> tuple[Params, Params]:
    """The (trained, frozen) parameters."""
    if saved is None:
        params = method.init(jax.random.key(config.seed))
    else:
        _log.info("resuming after step %d", saved)
        params = checkpoints.restore_params(workdir, saved)
    paths = traverse_util.flatten_dict(params, sep="/")
    for prefix in config.model.frozen:
        if not any(path.startswith(prefix) for path in paths):
            raise UserError(f"model.frozen names {prefix!r}, but no parameter's path starts so")
    return optimizer.split(params, tuple(config.model.frozen))


def _mean_if_finite(window: dict[int, Metrics], saved: int | None) -> dict[str, float]:
    steps = jax.device_get(window)
    for step, metrics in steps.items():
        bad = [name for name, value in metrics.items() if not math.isfinite(value)]
        if bad:
            terms = [name for name in bad if name not in ("loss", "grad_norm")] or bad
            kept = f"the checkpoint of step {saved} is kept" if saved else "nothing was saved"
            raise UserError(
                f"stopped at step {step}: not finite: {', '.join(terms)}; {kept}. "
                "A lower optimizer.rate may help"
            )
    names = dict.fromkeys(["loss", *metrics])
    return {name: sum(float(m[name]) for m in steps.values()) / len(steps) for name in names}
