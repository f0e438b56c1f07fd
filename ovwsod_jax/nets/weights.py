"""Finding and reading pretrained weights."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ovwsod_jax.errors import UserError
from ovwsod_jax.pickles import read_pickle

Params = dict[str, Any]
# The part of the parameters that is never trained. In a module it is a Linen collection.
CONSTANTS = "constants"
# OpenAI's CLIP models have only the second.
_FILES = ("model.safetensors", "flax_model.msgpack")


@functools.cache
def locate(source: str) -> Path:
    """The weights file of a local folder, or of a Hugging Face model, downloaded once."""
    local = Path(source).expanduser()
    if local.is_file():
        return local
    if local.is_dir():
        for name in _FILES:
            if (local / name).is_file():
                return local / name
        raise UserError(f"{source} holds no {_FILES[0]}")

    import huggingface_hub as hub

    try:
        for name in _FILES:
            if isinstance(cached := hub.try_to_load_from_cache(source, name), str):
                return Path(cached)
        try:
            return Path(hub.hf_hub_download(source, _FILES[0]))
        except hub.errors.RemoteEntryNotFoundError:
            return Path(hub.hf_hub_download(source, _FILES[1]))
    except Exception as error:  # The hub client raises many unrelated types.
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"{source} is not a folder, and could not be downloaded from the hub: {cause}"
        ) from error


class Tensors:
    """The tensors of a weights file as float32, with PyTorch's names and order of axes."""

    def __init__(self, source: str, architecture: str) -> None:
        self.problem = f"{source} does not hold {architecture} weights"
        path = locate(source)
        try:
            self.names, self._read = _open(path)
        except UserError:
            raise
        except Exception as error:  # Each format has errors of its own.
            raise UserError(f"{self.problem}: {error}") from error

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.names:
            raise UserError(f"{self.problem}: it has no tensor {name}")
        return self._read(name).astype(np.float32, copy=False)

    def layer(self, name: str) -> Params:
        return from_torch(self[f"{name}.weight"], self[f"{name}.bias"])


def _open(path: Path) -> tuple[set[str], Callable[[str], np.ndarray]]:
    if path.suffix == ".pkl":
        tensors = read_pickle(path)
    elif path.suffix == ".msgpack":
        from flax import serialization, traverse_util

        tensors, tree = {}, serialization.msgpack_restore(path.read_bytes())
        for (*layer, part), value in traverse_util.flatten_dict(tree).items():
            name = ".".join([*layer, "bias" if part == "bias" else "weight"])
            tensors[name] = value.T if part == "kernel" else value
    else:
        import safetensors

        file = safetensors.safe_open(path, framework="np")
        return set(file.keys()), file.get_tensor
    return set(tensors.keys()), tensors.__getitem__


def from_torch(weight: np.ndarray, bias: np.ndarray) -> Params:
    """A PyTorch convolution, linear layer or layer norm as Linen parameters."""
    if weight.ndim == 1:
        return {"scale": weight, "bias": bias}
    return {"kernel": kernel_from_torch(weight), "bias": bias}


def kernel_from_torch(weight: np.ndarray) -> np.ndarray:
    return weight.transpose(*range(2, weight.ndim), 1, 0)
