"""The parameters that training starts from."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray
from ml_collections import ConfigDict

from ovwsod_jax import trained
from ovwsod_jax.codet import model
from ovwsod_jax.codet.examples import make_view
from ovwsod_jax.codet.settings import is_cascade
from ovwsod_jax.engine import start
from ovwsod_jax.nets import backbones
from ovwsod_jax.nets.weights import CONSTANTS, Params


def parameters(config: ConfigDict, tables: Params, key: PRNGKeyArray) -> Params:
    """Those of `train.start_workdir` or `model.weights`, random ones for the rest, and `tables`."""
    source = config.train.start_workdir or config.model.weights
    if config.train.start_workdir:
        given = _of_another_run(config, source)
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


def _of_another_run(config: ConfigDict, source: str) -> Params:
    """Its detector. The discovery MLP and the text tables are made anew."""
    run, params = trained.load(source)
    fields = "text.weights model.backbone model.rpn model.box_head model.pyramid_channels model.eva"
    trained.check_alike(source, run.config, config, fields)
    params[CONSTANTS].pop("concepts", None)
    anew = ("discovery",) if config.model.mask_channels else ("discovery", "mask_head")
    return {name: part for name, part in params.items() if not name.startswith(anew)}
