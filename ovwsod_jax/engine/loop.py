"""The one training loop."""

import contextlib
import logging
import math
import time
from pathlib import Path

import jax
from jax.sharding import Mesh
from jaxtyping import PyTree
from ml_collections import ConfigDict
from optax import GradientTransformation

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
    transform = optimizer.create(config.optimizer, settings.steps)
    rate = optimizer.schedule(config.optimizer, settings.steps)
    state, frozen = _starting_point(method, config, transform, mesh, workdir, saved)
    update = make_step(method.loss, transform, mesh, config.seed)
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
        window: dict[int, Metrics] = {}
        since = time.perf_counter()
        for step, batch in enumerate(feed, done + 1):
            state, window[step] = update(state, frozen, batch, step)
            saving = step % settings.checkpoint_every == 0 or step == settings.steps
            if not saving and step % settings.log_every:
                continue
            # The only wait for the device. Every step is checked before any later one is saved.
            values = _mean_if_finite(window, saved)
            speed = len(window) * settings.batch_size / (time.perf_counter() - since)
            log.write(step, values | {"rate": float(rate(step - 1)), "images_per_second": speed})
            window, since = {}, time.perf_counter()
            if saving:
                writer.save(step, state)
                saved = step


def _starting_point(
    method: Method,
    config: ConfigDict,
    transform: GradientTransformation,
    mesh: Mesh,
    workdir: Path,
    saved: int | None,
) -> tuple[State, Params]:
    if saved is None:
        params = method.init(jax.random.key(config.seed))
    else:
        _log.info("resuming after step %d", saved)
        params = checkpoints.restore_params(workdir, saved)
    trained, frozen = optimizer.split(params, tuple(config.model.frozen))
    for prefix in config.model.frozen:
        if not optimizer.split(frozen, (prefix,))[1]:
            raise UserError(f"model.frozen names {prefix!r}, but no parameter's path starts so")
    if saved is None:
        optimizer_state = jax.jit(transform.init)(trained)
    else:
        like = jax.eval_shape(transform.init, trained)
        optimizer_state = checkpoints.restore_optimizer(workdir, saved, like)
    return replicate((State(trained, optimizer_state), frozen), mesh)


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
