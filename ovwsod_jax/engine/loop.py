"""The one training loop."""

import contextlib
import logging
import math
import time
from pathlib import Path

import jax
from flax import traverse_util
from jax.sharding import Mesh
from jaxtyping import PyTree
from ml_collections import ConfigDict

from ovwsod_jax.data.parallel import prefetch
from ovwsod_jax.engine import checkpoints, optimizer
from ovwsod_jax.engine.mesh import replicate, shard
from ovwsod_jax.engine.method import Method
from ovwsod_jax.engine.metric_log import MetricLog
from ovwsod_jax.engine.step import Metrics, State, make_step
from ovwsod_jax.errors import UserError
from ovwsod_jax.nets.weights import Params

_log = logging.getLogger(__name__)


def train(method: Method, config: ConfigDict, mesh: Mesh, workdir: Path) -> None:
    """Trains to `train.steps`, from the latest checkpoint if there is one."""
    settings = config.train
    saved = checkpoints.latest_step(workdir)
    done = saved or 0
    if done >= settings.steps:
        _log.info("all %d steps are done", done)
        return
    params, frozen = replicate(_starting_point(method, config, workdir, saved), mesh)
    batches = method.batches()

    def load(step: int) -> PyTree:
        return shard(batches(step, jax.process_index(), jax.process_count()), mesh)

    with (
        checkpoints.Writer(workdir) as writer,
        MetricLog(workdir, done, settings.steps) as log,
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
            update = make_step(method.loss, transform, mesh, config.seed)
            if done > start:
                like = jax.eval_shape(transform.init, params)
                state = State(params, checkpoints.restore_optimizer(workdir, done, like))
            else:
                state = State(params, jax.jit(transform.init)(params))
            state = replicate(state, mesh)

            window: dict[int, Metrics] = {}
            since = time.perf_counter()
            for step in range(max(done, start) + 1, end + 1):
                state, window[step] = update(state, frozen, next(feed), step)
                saving = step % settings.checkpoint_every == 0 or step == end
                if not saving and step % settings.log_every:
                    continue
                # The only wait for the device. Each step is checked before any later one is saved.
                values = _mean_if_finite(window, saved) | {"rate": float(rate(step - 1 - start))}
                speed = len(window) * stage.images / (time.perf_counter() - since)
                log.write(step, values | {"images_per_second": speed})
                window, since = {}, time.perf_counter()
                if saving:
                    writer.save(step, state)
                    saved = step
            params = state.params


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
