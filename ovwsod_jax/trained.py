"""A trained model, from a work directory or a bundle: a folder of weights and their config."""

import operator
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from flax import traverse_util
from ml_collections import ConfigDict

from ovwsod_jax import settings
from ovwsod_jax import workdir as runs
from ovwsod_jax.errors import UserError, first_line
from ovwsod_jax.files import as_path, listed, replacing
from ovwsod_jax.nets.weights import Params

HUB = "hf://"


class Trained(NamedTuple):
    run: runs.Run
    params: Params


def load(source: str | os.PathLike, overrides: Mapping[str, str] = {}) -> Trained:
    """As text, `source` may also name a bundle on the Hugging Face hub."""
    if isinstance(source, str) and _is_on_hub(source):
        source = _downloaded(source)
    folder = as_path(os.fspath(source)).expanduser()
    if (folder / runs.BUNDLED).is_file() and not (folder / "checkpoints").exists():
        # A stranger's config does not get to say where files are written.
        run = runs.read(folder, {"data.cache": settings.defaults().data.cache, **overrides})
        try:
            flat = safetensors.numpy.load((folder / runs.BUNDLED).read_bytes())
        except safetensors.SafetensorError as error:
            raise UserError(f"{folder / runs.BUNDLED} is damaged: {error}") from error
        return Trained(run, traverse_util.unflatten_dict(flat, "/"))

    run = runs.read(folder, overrides)
    from ovwsod_jax.engine import checkpoints

    return Trained(run, checkpoints.restore_params(folder, checkpoints.needed_step(folder)))


def write_bundle(model: Trained, folder: Path) -> None:
    """Without the optimiser's state, and without the paths of the data."""
    if {path.name for path in listed(folder)} - {"README.md", ".git", ".gitattributes"}:
        raise UserError(f"{folder} is not empty")
    config = ConfigDict(model.run.config.to_dict())
    paths = {
        name: os.path.basename(value)
        for name, value in settings.flatten(config.to_dict())
        if isinstance(value, str) and value.startswith(("/", "gs://")) and name != "text.weights"
    }
    config.update_from_flattened_dict(paths)
    flat = traverse_util.flatten_dict(model.params, sep="/")
    with replacing(folder / runs.BUNDLED) as temporary:
        temporary.write_bytes(
            safetensors.numpy.save({k: np.array(v, order="C") for k, v in flat.items()})
        )
    runs.store(folder, model.run._replace(config=config))


def check_alike(source: str, theirs: ConfigDict, ours: ConfigDict, fields: str) -> None:
    """Whether a run can start from another's parameters, by the space-separated `fields`."""
    for name in ("method", *fields.split()):
        if operator.attrgetter(name)(theirs) != operator.attrgetter(name)(ours):
            raise UserError(f"train.start_workdir, {source}, was trained with another {name}")


def _is_on_hub(source: str) -> bool:
    """`owner/name` is, unless there is a folder named like the owner."""
    owner, *rest = source.split("/")
    is_local = owner in ("", "~") or os.path.exists(owner)
    return source.startswith(HUB) or (len(rest) == 1 and all(rest) and not is_local)


def _downloaded(source: str) -> Path:
    import huggingface_hub as hub

    try:
        files = ["config.json", runs.BUNDLED]
        return Path(hub.snapshot_download(source.removeprefix(HUB), allow_patterns=files))
    except Exception as error:  # The hub client raises many unrelated types.
        raise UserError(
            f"{source} is not a work directory, and could not be downloaded from the hub: "
            + first_line(error)
        ) from error
