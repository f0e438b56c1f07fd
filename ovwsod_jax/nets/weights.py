"""Finding and reading pretrained weights."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from ovwsod_jax.errors import UserError

Params = dict[str, Any]
_FILE = "model.safetensors"


@functools.cache
def locate(source: str) -> Path:
    """The weights file of a local folder, or of a Hugging Face model, downloaded once."""
    local = Path(source).expanduser()
    if local.is_file():
        return local
    if local.is_dir():
        if not (local / _FILE).is_file():
            raise UserError(f"{source} holds no {_FILE}")
        return local / _FILE

    import huggingface_hub

    try:
        cached = huggingface_hub.try_to_load_from_cache(source, _FILE)
        if isinstance(cached, str):
            return Path(cached)
        return Path(huggingface_hub.hf_hub_download(source, _FILE))
    except Exception as error:  # The hub client raises many unrelated types.
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"{source} is not a folder, and could not be downloaded from the hub: {cause}"
        ) from error


class Tensors:
    """The tensors of a safetensors file, read one at a time as float32."""

    def __init__(self, source: str, architecture: str) -> None:
        import safetensors

        self._problem = f"{source} does not hold {architecture} weights"
        try:
            self._file = safetensors.safe_open(locate(source), framework="np")
        except safetensors.SafetensorError as error:
            raise UserError(f"{self._problem}: {error}") from error
        self.names = set(self._file.keys())

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.names:
            raise UserError(f"{self._problem}: it has no tensor {name}")
        return self._file.get_tensor(name).astype(np.float32, copy=False)

    def layer(self, name: str) -> Params:
        return from_torch(self[f"{name}.weight"], self[f"{name}.bias"])


def from_torch(weight: np.ndarray, bias: np.ndarray) -> Params:
    """A PyTorch convolution, linear layer or layer norm as Linen parameters."""
    if weight.ndim == 1:
        return {"scale": weight, "bias": bias}
    return {"kernel": weight.transpose(*range(2, weight.ndim), 1, 0), "bias": bias}
