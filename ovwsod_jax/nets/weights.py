"""Finding and reading pretrained weights."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ovwsod_jax.errors import UserError, first_line
from ovwsod_jax.files import as_path, fetched, in_bucket
from ovwsod_jax.pickles import read_pickle, read_torch

Params = dict[str, Any]
# The part of the parameters that is never trained. In a module it is a Linen collection.
CONSTANTS = "constants"
# OpenAI's CLIP models have only the second.
_FILES = ("model.safetensors", "flax_model.msgpack")
_TORCH_SUFFIXES = (".pth", ".pt", ".bin")


def is_at_hand(source: str) -> bool:
    """Whether `locate` needs no download."""
    return bool(source) and (
        as_path(source).expanduser().exists() or _downloaded(source) is not None
    )


def _downloaded(source: str) -> Path | None:
    import huggingface_hub as hub

    files = (hub.try_to_load_from_cache(source, name) for name in _FILES)
    with contextlib.suppress(ValueError):  # It is no name on the hub.
        return next((Path(file) for file in files if isinstance(file, str)), None)
    return None


@functools.cache
def locate(source: str) -> Path:
    """A weights file, or that of a local folder or of a Hugging Face model, downloaded once."""
    local = as_path(source).expanduser()
    if local.is_file():
        return fetched(local)
    if in_bucket(local):
        raise UserError(f"there is no file {source}; in a bucket, weights must be one file")
    if local.suffix in (*_TORCH_SUFFIXES, ".pkl", ".safetensors") and not local.is_dir():
        raise UserError(f"the weights file {source} does not exist")
    if local.is_dir():
        for name in _FILES:
            if (local / name).is_file():
                return local / name
        raise UserError(f"{source} holds no {_FILES[0]}")

    import huggingface_hub as hub

    try:
        if cached := _downloaded(source):
            return cached
        try:
            return Path(hub.hf_hub_download(source, _FILES[0]))
        except hub.errors.RemoteEntryNotFoundError:
            return Path(hub.hf_hub_download(source, _FILES[1]))
    except Exception as error:  # The hub client raises many unrelated types.
        raise UserError(
            f"{source} is not a folder, and could not be downloaded from the hub: "
            + first_line(error)
        ) from error


class Tensors:
    """The tensors of a weights file as float32, with PyTorch's names and order of axes."""

    def __init__(self, source: str, architecture: str = "this config's") -> None:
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
        try:
            return np.asarray(self._read(name)).astype(np.float32, copy=False)
        except Exception as error:  # Each format has errors of its own.
            raise UserError(f"{self.problem}: cannot read {name}: {error}") from error

    def prefix(self, *endings: str) -> str | None:
        """What comes before any of the `endings` in a tensor's name, or None."""
        pairs = itertools.product(endings, sorted(self.names))
        return next((n.removesuffix(end) for end, n in pairs if f".{n}".endswith(f".{end}")), None)


def _open(path: Path) -> tuple[set[str], Callable[[str], np.ndarray]]:
    if path.suffix in (".pkl", *_TORCH_SUFFIXES):
        saved = read_pickle(path) if path.suffix == ".pkl" else read_torch(path)
        inner = next((saved[k] for k in ("model", "state_dict", "blobs") if k in saved), saved)
        # A model that was saved from several GPUs is wrapped in a "module".
        tensors = {name.removeprefix("module."): value for name, value in inner.items()}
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


def kernel_from_torch(weight: np.ndarray) -> np.ndarray:
    return weight.transpose(*range(2, weight.ndim), 1, 0)
