"""What the cases share. Each gives our work and PyTorch's, on the same generated inputs."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from jax.sharding import Mesh
from ml_collections import ConfigDict

from ovwsod_jax.engine import costs, optimizer
from ovwsod_jax.engine.mesh import place, shard
from ovwsod_jax.engine.method import Servable
from ovwsod_jax.engine.step import Loss, State, make_step
from ovwsod_jax.serving import runtime


class Setting(NamedTuple):
    """What the command line left out is None, until a case fills in its own default."""

    mesh: Mesh
    device: torch.device
    size: tuple[int, int] | None
    proposals: int
    batch: int | None

    def or_else(self, size: tuple[int, int], batches: tuple[int, int]) -> Setting:
        """`batches` are for a CPU and for a GPU."""
        batch = batches[self.device.type != "cpu"]
        return self._replace(size=self.size or size, batch=self.batch or batch)

    def tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.tensor(np.asarray(array), device=self.device)


class Case(NamedTuple):
    """`ours` and `baseline` must return the same numbers.

    Attributes:
      baseline: It is told whether to use bfloat16, and `layout` makes its result comparable.
      flops: Those of our products and convolutions, without padding.
      compiled: The baseline's parts that `torch.compile` can take whole.
    """

    ours: Callable[[], Any]
    baseline: Callable[[bool], torch.Tensor]
    layout: Callable[[torch.Tensor], torch.Tensor] = lambda x: x
    flops: float = 0.0
    images: int = 1
    compiled: Sequence[torch.nn.Module] = ()


def flops_of(function: jax.stages.Wrapped, *arguments: Any) -> float:
    jaxpr = function.trace(*arguments).jaxpr
    return costs.estimate(jaxpr, jax.default_backend() == "cpu").flops


def random_boxes(rng: np.random.Generator, count: int, size: tuple[int, int]) -> np.ndarray:
    """Sized like selective search's on VOC: a median side of 11%, and a mean area of 5%."""
    side = 0.03 * np.exp(rng.rayleigh(1.13, (count, 1)))
    share = side * np.exp(rng.normal(0, 0.5, (count, 1)) * (1, -1))
    sides = np.maximum(np.minimum(share, 1) * size[::-1], 2)
    corner = rng.uniform(0, 1, (count, 2)) * (size[::-1] - sides)
    return np.floor(np.concatenate([corner, corner + sides], axis=1)).astype(np.float32)


def our_step(
    setting: Setting,
    config: ConfigDict,
    loss: Loss,
    params: dict[str, Any],
    batch: Any,
    unpadded: Any = None,
) -> tuple[Callable[[], jax.Array], float]:
    """A function that makes the loop's update on one batch and gives the loss, and its FLOPs."""
    batch, params = shard(batch, setting.mesh), jax.tree.map(np.copy, params)
    trained, frozen = place(optimizer.split(params, config.model.frozen), setting.mesh)
    transform = optimizer.create(config.optimizer, config.train.steps)
    state = place(State(trained, transform.init(trained)), setting.mesh)
    update = make_step(loss, transform, setting.mesh, seed=0)

    def step() -> jax.Array:
        nonlocal state
        state, metrics = jax.block_until_ready(update(state, frozen, batch, 0))
        return metrics["loss"]

    return step, flops_of(update, state, frozen, unpadded or batch, 0)


def onnx_scores(servable: Servable, **inputs: np.ndarray) -> Callable[[], np.ndarray]:
    """Each call runs the exported file on the CPU, at the size of the image that it is given."""
    from ovwsod_jax.exporting import graph

    logging.getLogger("onnx_ir").setLevel(logging.ERROR)
    sides = sorted(inputs["image"].shape[:2])
    model = graph.build(servable._replace(sides=sides), []).SerializeToString()
    session = runtime.session(model, "cpu")
    return lambda: session.run(["scores"], inputs)[0]


def first_rate(config: ConfigDict) -> float:
    return float(optimizer.schedule(config.optimizer, config.train.steps)(0))
