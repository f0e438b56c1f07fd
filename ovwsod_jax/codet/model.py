"""Which detector a config has."""

from jax.typing import DTypeLike
from ml_collections import ConfigDict

from ovwsod_jax.codet import cascade, faster_rcnn
from ovwsod_jax.codet.network import Network
from ovwsod_jax.codet.settings import is_cascade
from ovwsod_jax.nets.weights import Params


def build(config: ConfigDict, params: Params, dtype: DTypeLike) -> Network:
    return (cascade if is_cascade(config) else faster_rcnn).build(config, params, dtype)


def stage_count(config: ConfigDict) -> int:
    return len((cascade.Cascade if is_cascade(config) else faster_rcnn.FasterRcnn).stages)
