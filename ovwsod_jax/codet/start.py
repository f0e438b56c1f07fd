"""The parameters that training starts from."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jaxtyping import PRNGKeyArray
from ml_collections import ConfigDict

from ovwsod_jax import workdir as runs
from ovwsod_jax.codet import model
from ovwsod_jax.codet.examples import make_view
from ovwsod_jax.engine import checkpoints
from ovwsod_jax.errors import UserError
from ovwsod_jax.nets import backbones
from ovwsod_jax.nets.weights import CONSTANTS, Params


def parameters(config: ConfigDict, tables: Params, key: PRNGKeyArray) -> Params:
    """Those of `train.start_workdir` or `model.weights`, random ones for the rest, and `tables`."""
    source = config.train.start_workdir or config.model.weights
    if config.train.start_workdir:
        given = _of_another_run(config, Path(source))
    else:
        given = backbones.load(config.model.backbone, source) if source else {}
    given[CONSTANTS] = given.get(CONSTANTS, {}) | tables
    network = model.build(config, given, jnp.float32)
    size = (4 * network.backbone.stride,) * 2
    view = make_view(np.zeros((*size, 3), np.uint8), size, size, size)

    def draw(key: PRNGKeyArray) -> Params:
        variables = network.init(key, view, config.discovery.regions, config.discovery.group_size)
        tree = {**variables["params"], CONSTANTS: variables.get(CONSTANTS, {})}
        return traverse_util.flatten_dict(tree, sep="/")

    flat, wanted = traverse_util.flatten_dict(given, sep="/"), jax.eval_shape(draw, key)
    for path, like in wanted.items():
        if path in flat and flat[path].shape != like.shape:
            shapes = f"{flat[path].shape}, not {like.shape}"
            raise UserError(f"{source} does not fit this config: {path} has the shape {shapes}")
    missing = wanted.keys() - flat.keys()
    drawn = jax.jit(lambda key: {path: x for path, x in draw(key).items() if path in missing})(key)
    return traverse_util.unflatten_dict(flat | drawn, "/")


def _of_another_run(config: ConfigDict, workdir: Path) -> Params:
    """Its detector. The discovery MLP and the text tables are made anew."""
    earlier, step = runs.read(workdir, {}).config, checkpoints.latest_step(workdir)
    if step is None:
        raise UserError(f"train.start_workdir, {workdir}, has no checkpoint yet")

    def detector(config: ConfigDict) -> dict[str, object]:
        parts = {name: config.model.get(name) for name in ("backbone", "rpn", "box_head")}
        return {"text.weights": config.get("text", {}).get("weights")} | {
            f"model.{name}": value for name, value in parts.items()
        }

    theirs = detector(earlier)
    for name, value in detector(config).items():
        if value != theirs[name]:
            raise UserError(f"train.start_workdir, {workdir}, was trained with another {name}")
    params = checkpoints.restore_params(workdir, step)
    params.pop("discovery", None)
    params[CONSTANTS].pop("concepts", None)
    return params
