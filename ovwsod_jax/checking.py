"""The `check` command: lowers a config's training steps for devices that need not be present."""

import logging
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jaxtyping import PyTree
from ml_collections import ConfigDict

from ovwsod_jax.engine import costs, optimizer
from ovwsod_jax.engine import mesh as meshes
from ovwsod_jax.engine import method as methods
from ovwsod_jax.engine.method import Stage
from ovwsod_jax.engine.step import State, make_step
from ovwsod_jax.errors import UserError
from ovwsod_jax.nets.weights import is_at_hand

# The share of a GPU that JAX takes. It also leaves room for what the estimate misses.
_USABLE = 0.75
_log = logging.getLogger(__name__)


class Estimate(NamedTuple):
    """One stage's step, per device. All but `flops` are in bytes.

    Attributes:
      state: The parameters and the optimiser's state, as they are held between steps.
      memory: That, the batch, and the most intermediate results at once, gradients among them.
    """

    stage: Stage
    batch: PyTree
    flops: float
    state: int
    memory: int
    exchanged: int


def run(config: ConfigDict, devices: int, platform: str | None, memory: float) -> None:
    """With no `platform`, for both a TPU and a GPU. `memory` is one device's, in GB."""
    if devices < 1:
        raise UserError("--devices must be at least 1")
    platforms = {None: ["tpu", "cuda"], "gpu": ["cuda"]}.get(platform, [str(platform)])
    for number, each in enumerate(estimates(config, devices, platforms), 1):
        print(f"stage {number}: {each.stage.steps:,} steps of {each.stage.images} images")
        for path, x in jax.tree.leaves_with_path(each.batch):
            if len(x.shape) > 2:
                print(f"  {jax.tree_util.keystr(path)[1:]}: {x.dtype}{list(x.shape)}")
        print(
            f"  lowered for {' and '.join(platforms)} on {devices} devices, in {config.precision}"
        )
        print(
            f"  estimated per device: {each.flops / 1e9:,.0f} GFLOPs; {each.memory / 1e9:.1f} GB, "
            f"of which {each.state / 1e9:.1f} for parameters and optimiser; "
            f"{each.exchanged / 1e6:,.0f} MB sent a step"
        )
        if each.memory > _USABLE * memory * 1e9:
            remedies = _remedies(config, devices, each.stage.images // devices)
            _log.warning(
                "warning: stage %d may not fit in --memory=%g GB%s", number, memory, remedies
            )


def estimates(config: ConfigDict, devices: int, platforms: Sequence[str]) -> Iterator[Estimate]:
    # Nothing is computed, so an accelerator stays free for a run that may be using it.
    jax.config.update("jax_platforms", "cpu")
    if config.precision == "auto" and "cpu" not in platforms:
        config.precision = "bfloat16"
    mesh = AbstractMesh((devices,), (meshes.AXIS,), (AxisType.Auto,))
    meshes.check_batch_size(config.train.batch_size, mesh)
    methods.create(config, ())  # Checks the config before the data, which can take minutes to read.
    method = methods.create(config, _classes(config))
    if config.model.weights and not is_at_hand(config.model.weights):
        _log.info(
            "weights: %s is not here, so the backbone has its usual size", config.model.weights
        )

    def placed(tree: PyTree, shardings: PyTree) -> PyTree:
        return jax.tree.map(
            lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), tree, shardings
        )

    params, batches = method.sketch()
    trained, frozen = optimizer.split(params, tuple(config.model.frozen))
    counts = (sum(x.size for x in jax.tree.leaves(tree)) for tree in (trained, frozen))
    print("parameters: {:,} trained, {:,} frozen".format(*counts))
    frozen, fsdp = placed(frozen, meshes.layout(frozen, mesh)), config.train.fsdp
    for stage, batch in zip(method.stages(), batches, strict=True):
        if not stage.steps:
            continue
        transform, _ = optimizer.for_stage(config.optimizer, stage)
        state = State(trained, jax.eval_shape(transform.init, trained))
        state = placed(state, meshes.layout(state, mesh, fsdp))
        batch = placed(batch, jax.tree.map(lambda _: NamedSharding(mesh, meshes.SHARDED), batch))
        update = make_step(method.loss, transform, mesh, config.seed, fsdp)
        traced = update.trace(state, frozen, batch, 1)
        lowered = [traced.lower(lowering_platforms=(name,)) for name in platforms]
        flops, activations = costs.estimate(traced.jaxpr)
        held = costs.held((state, frozen))
        memory = held + costs.held(batch) + activations
        yield Estimate(stage, batch, flops, held, memory, costs.exchanged(lowered[0], devices))


def _remedies(config: ConfigDict, devices: int, images: int) -> str:
    """`images` is how many a device takes in a step."""
    flags = {
        f"train.accumulation={2 * config.train.accumulation}": config.train.accumulation < images,
        "train.fsdp=true": devices > 1 and not config.train.fsdp,
    }
    return "".join(f"; try --config.{flag}" for flag, helps in flags.items() if helps)


def _classes(config: ConfigDict) -> Sequence[str]:
    """Those of the data if it is there. Reading it logs a summary, and counts the concepts."""
    sources = [config.data.train, config.data.get("captions")]
    if config.data.train and all("://" in each or os.path.exists(each) for each in sources if each):
        training = methods.read(config)
        if "captions" in training.splits:
            config.check.concepts = len(training.splits["captions"].classes)
        return training.classes
    _log.info(
        "data: not here, so assuming %s", ", ".join(f"{n} {k}" for k, n in config.check.items())
    )
    return [str(i) for i in range(config.check.classes)]
