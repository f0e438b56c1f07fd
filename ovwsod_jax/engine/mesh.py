"""The devices, and how images and parameters are laid out on them."""

import collections
import logging
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import PyTree

from ovwsod_jax.errors import UserError

AXIS = "images"
SHARDED = PartitionSpec(AXIS)
REPLICATED = PartitionSpec()

_log = logging.getLogger(__name__)


def start(platform: str | None, cache: Path) -> Mesh:
    """A mesh of all devices. A `platform` that cannot be had is an error, never the CPU."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(cache / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    if platform:
        name = "cuda" if platform == "gpu" else platform
        jax.config.update("jax_platforms", ",".join(dict.fromkeys([name, "cpu"])))
    asked = (jax.config.values["jax_platforms"] or "").partition(",")[0]
    try:
        devices = jax.devices(asked or None)
    except (RuntimeError, AssertionError) as error:
        raise UserError(
            f"JAX cannot use the platform {asked!r}; the README has the install command for it"
            if asked
            else f"JAX cannot start: {error}"
        ) from error
    kinds = collections.Counter(f"{d.device_kind} ({d.platform})" for d in devices)
    _log.info("devices: %s", ", ".join(f"{count} x {kind}" for kind, count in kinds.items()))
    return Mesh(np.array(devices), (AXIS,))


def compute_dtype(precision: str) -> DTypeLike:
    """The type of convolutions and products: "auto" is bfloat16, except on a CPU."""
    if precision == "auto":
        return jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
    return jnp.dtype(precision)


def check_batch_size(batch_size: int, mesh: Mesh | AbstractMesh) -> None:
    if batch_size % mesh.size:
        larger = -(-batch_size // mesh.size) * mesh.size
        raise UserError(
            f"{mesh.size} devices cannot share a batch of {batch_size} images; "
            f"set train.batch_size to a multiple of {mesh.size}, such as {larger}"
        )


def shard(batch: PyTree, mesh: Mesh) -> PyTree:
    """This host's images as its part of a global batch."""
    return jax.make_array_from_process_local_data(NamedSharding(mesh, SHARDED), batch)


def per_image(function: Callable[[PyTree, PyTree], PyTree], mesh: Mesh) -> jax.stages.Wrapped:
    """Compiles (shared, one image) -> result for a batch that is spread over the mesh."""
    mapped, specs = jax.vmap(function, in_axes=(None, 0)), (REPLICATED, SHARDED)
    return jax.jit(jax.shard_map(mapped, mesh=mesh, in_specs=specs, out_specs=SHARDED))


def replicate(tree: PyTree, mesh: Mesh) -> PyTree:
    return jax.device_put(tree, NamedSharding(mesh, REPLICATED))
