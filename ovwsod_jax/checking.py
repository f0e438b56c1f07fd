"""The `check` command: lowers a config's training steps for devices that need not be present."""

import logging
import os
from collections.abc import Sequence

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree
from ml_collections import ConfigDict

from ovwsod_jax.engine import costs, optimizer
from ovwsod_jax.engine import mesh as meshes
from ovwsod_jax.engine import method as methods
from ovwsod_jax.engine.step import State, make_step
from ovwsod_jax.errors import UserError
from ovwsod_jax.nets.weights import is_at_hand

_log = logging.getLogger(__name__)


def run(config: ConfigDict, devices: int, platform: str | None) -> None:
    """With no `platform`, for both a TPU and a GPU."""
    if devices < 1:
        raise UserError("--devices must be at least 1")
    # Nothing is computed, so an accelerator stays free for a run that may be using it.
    jax.config.update("jax_platforms", "cpu")
    platforms = {None: ["tpu", "cuda"], "gpu": ["cuda"]}.get(platform, [str(platform)])
    if config.precision == "auto" and platform != "cpu":
        config.precision = "bfloat16"
    mesh = AbstractMesh((devices,), (meshes.AXIS,))
    meshes.check_batch_size(config.train.batch_size, mesh)
    methods.create(config, ())  # Checks the config before the data, which can take minutes to read.
    method = methods.create(config, _classes(config))
    if config.model.weights and not is_at_hand(config.model.weights):
        _log.info(
            "weights: %s is not here, so the backbone has its usual size", config.model.weights
        )

    def placed(tree: PyTree, spec: PartitionSpec = meshes.REPLICATED) -> PyTree:
        sharding = NamedSharding(mesh, spec)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree
        )

    params, batches = method.sketch()
    trained, frozen = optimizer.split(params, tuple(config.model.frozen))
    counts = (sum(x.size for x in jax.tree.leaves(tree)) for tree in (trained, frozen))
    print("parameters: {:,} trained, {:,} frozen".format(*counts))
    stages = [(s, batch) for s, batch in zip(method.stages(), batches, strict=True) if s.steps]
    for number, (stage, batch) in enumerate(stages, 1):
        transform, _ = optimizer.for_stage(config.optimizer, stage)
        state = State(trained, jax.eval_shape(transform.init, trained))
        update = make_step(method.loss, transform, mesh, config.seed)
        traced = update.trace(placed(state), placed(frozen), placed(batch, meshes.SHARDED), 1)
        for name in platforms:
            traced.lower(lowering_platforms=(name,))
        flops, activations = costs.estimate(traced.jaxpr.jaxpr)
        held = costs.size((state, frozen)), costs.size(batch) // devices + activations
        print(f"stage {number}: {stage.steps:,} steps of {stage.images} images")
        for path, x in jax.tree.leaves_with_path(batch):
            if len(x.shape) > 2:
                print(f"  {jax.tree_util.keystr(path)[1:]}: {x.dtype}{list(x.shape)}")
        print(
            f"  lowered for {' and '.join(platforms)} on {devices} devices, in {config.precision}"
        )
        print(
            f"  estimated per device: {flops / 1e9:,.0f} GFLOPs; {sum(held) / 1e9:.1f} GB, "
            f"of which {held[0] / 1e9:.1f} for parameters and optimiser"
        )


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
