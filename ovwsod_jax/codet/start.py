"""The parameters that training starts from."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray
from ml_collections import ConfigDict

from ovwsod_jax import workdir as runs
from ovwsod_jax.codet import model
from ovwsod_jax.codet.examples import make_view
from ovwsod_jax.codet.settings import is_cascade
from ovwsod_jax.engine import checkpoints, start
from ovwsod_jax.errors import UserError
from ovwsod_jax.files import as_path
from ovwsod_jax.nets import backbones
from ovwsod_jax.nets.weights import CONSTANTS, Params


def parameters(config: ConfigDict, tables: Params, key: PRNGKeyArray) -> Params:
    """Those of `train.start_workdir` or `model.weights`, random ones for the rest, and `tables`."""
    source = config.train.start_workdir or config.model.weights
    if config.train.start_workdir:
        given = _of_another_run(config, as_path(source))
    else:
        given = backbones.load(config.model.backbone, source) if source else {}
    given[CONSTANTS] = given.get(CONSTANTS, {}) | tables
    return start.complete(given, initialiser(config, given), key, source)


def initialiser(config: ConfigDict, given: Params) -> start.Init:
    """Of the network that is as large as the backbone and the class table in `given`."""
    network = model.build(config, given, jnp.float32)
    size = (64 if is_cascade(config) else 4 * network.backbone.stride,) * 2
    view = make_view(np.zeros((*size, 3), np.uint8), size, size, size)
    sizes = config.discovery.regions, config.discovery.group_size
    return lambda key: network.init(key, view, *sizes)


def _of_another_run(config: ConfigDict, workdir: Path) -> Params:
    """Its detector. The discovery MLP and the text tables are made anew."""
    earlier, step = runs.read(workdir, {}).config, checkpoints.latest_step(workdir)
    if step is None:
        raise UserError(f"train.start_workdir, {workdir}, has no checkpoint yet")

    def detector(config: ConfigDict) -> dict[str, object]:
        names = ("backbone", "rpn", "box_head", "pyramid_channels", "eva")
        parts = {name: config.model.get(name) for name in names}
        return {"text.weights": config.get("text", {}).get("weights")} | {
            f"model.{name}": value for name, value in parts.items()
        }

    theirs = detector(earlier)
    for name, value in detector(config).items():
        if value != theirs[name]:
            raise UserError(f"train.start_workdir, {workdir}, was trained with another {name}")
    params = checkpoints.restore_params(workdir, step)
    params[CONSTANTS].pop("concepts", None)
    anew = ("discovery",) if config.model.mask_channels else ("discovery", "mask_head")
    return {name: part for name, part in params.items() if not name.startswith(anew)}
