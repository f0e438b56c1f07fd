"""The devices, and how images and parameters are laid out on them."""

import collections
import logging
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import PyTree
from ml_collections import ConfigDict

from ovwsod_jax import hosts
from ovwsod_jax.errors import UserError
from ovwsod_jax.files import as_path
from ovwsod_jax.ops.compiling import jit

AXIS = "images"
SHARDED = PartitionSpec(AXIS)
REPLICATED = PartitionSpec()

_FEWEST_TO_CUT = 1024
_log = logging.getLogger(__name__)


def start(config: ConfigDict, platform: str | None) -> Mesh:
    """A mesh of all devices. A `platform` that cannot be had is an error, never the CPU."""
    if config.precision == "float32":
        # Accelerators would otherwise round the inputs of float32 products.
        jax.config.update("jax_default_matmul_precision", "highest")
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(as_path(config.data.cache) / "compiled"))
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
    if hosts.index():
        logging.getLogger("ovwsod_jax").setLevel(logging.ERROR)
    if len(set(own := hosts.each(jax.local_device_count))) > 1:
        raise UserError(f"every process needs the same number of devices, but they have {own}")
    kinds = collections.Counter(f"{d.device_kind} ({d.platform})" for d in devices)
    named = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    _log.info("devices: %s%s", named, f", in {len(own)} processes" * (len(own) > 1))
    # A process reads consecutive rows of a batch, so its devices must be neighbours.
    devices = sorted(devices, key=lambda device: device.process_index)
    return Mesh(np.array(devices), (AXIS,))


def compute_dtype(precision: str) -> DTypeLike:
    """The type of convolutions and products: "auto" is bfloat16, except on a CPU."""
    if precision == "auto":
        return jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
    return jnp.dtype(precision)


def local(mesh: Mesh) -> Mesh:
    """This process's devices, for work that it does alone."""
    return Mesh(np.array(mesh.local_devices), (AXIS,))


def check_batch_size(batch_size: int, mesh: Mesh | AbstractMesh) -> None:
    if batch_size % mesh.size:
        counts = ", ".join(str(n) for n in range(1, batch_size + 1) if batch_size % n == 0)
        larger = -(-batch_size // mesh.size) * mesh.size
        raise UserError(
            f"{mesh.size} devices cannot share a batch of {batch_size} images; these numbers can: "
            f"{counts}. Or pass --scale={mesh.size // math.gcd(batch_size, mesh.size)}, or set "
            f"train.batch_size to a multiple of {mesh.size}, such as {larger}"
        )


def shard(batch: PyTree, mesh: Mesh) -> PyTree:
    """This host's images as its part of a global batch."""
    return jax.make_array_from_process_local_data(NamedSharding(mesh, SHARDED), batch)


def per_image(function: Callable[[PyTree, PyTree], PyTree], mesh: Mesh) -> jax.stages.Wrapped:
    """Compiles (shared, one image) -> result for a batch that is spread over the mesh."""
    mapped, specs = jax.vmap(function, in_axes=(None, 0)), (REPLICATED, SHARDED)
    return jit(jax.shard_map(mapped, mesh=mesh, in_specs=specs, out_specs=SHARDED))


def layout(tree: PyTree, mesh: Mesh | AbstractMesh, fsdp: bool = False) -> PyTree:
    """Each tensor's sharding. FSDP cuts its longest axis that the devices can share, if any."""

    def of(x: Any) -> NamedSharding:
        shape = np.shape(x)
        axes = [axis for axis, side in enumerate(shape) if side % mesh.size == 0]
        if not (fsdp and axes and len(shape) > 1 and math.prod(shape) >= _FEWEST_TO_CUT):
            return NamedSharding(mesh, REPLICATED)
        return NamedSharding(mesh, PartitionSpec(*[None] * max(axes, key=shape.__getitem__), AXIS))

    return jax.tree.map(of, tree)


def place(tree: PyTree, mesh: Mesh, fsdp: bool = False) -> PyTree:
    """Puts on the devices what every process holds whole."""

    def put(x: Any, sharding: NamedSharding) -> jax.Array:
        if getattr(x, "sharding", None) == sharding:
            return x
        return jax.make_array_from_callback(np.shape(x), sharding, np.asarray(x).__getitem__)

    return jax.tree.map(put, tree, layout(tree, mesh, fsdp))
