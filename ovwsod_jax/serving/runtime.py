"""Running an exported file with onnxruntime. Nothing here imports JAX."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from jaxtyping import Float

from ovwsod_jax.data import masks
from ovwsod_jax.data.images import read_image
from ovwsod_jax.data.parallel import cores, prefetch
from ovwsod_jax.data.proposals import propose
from ovwsod_jax.data.records import Found, Record
from ovwsod_jax.errors import UserError, first_line
from ovwsod_jax.files import fetched

_ERRORS_ONLY = 3


def onnxruntime() -> ModuleType:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


def session(model: Path | bytes, platform: str | None) -> Any:
    runtime = onnxruntime()
    has_gpu = "CUDAExecutionProvider" in runtime.get_available_providers()
    if platform == "tpu" or (platform == "gpu" and not has_gpu):
        raise UserError(f"onnxruntime cannot use the platform {platform!r} here")
    providers = ["CUDAExecutionProvider"] * (has_gpu and platform != "cpu")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = cores(), _ERRORS_ONLY
    # Spinning threads would take the cores from the decoding and the search of the next image.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return runtime.InferenceSession(model, options, [*providers, "CPUExecutionProvider"])


class OnnxModel:
    def __init__(self, path: Path, platform: str | None = None) -> None:
        if not path.is_file():
            raise UserError(f"there is no file {path}")
        try:
            self._session = session(fetched(path), platform)
            metadata = self._session.get_modelmeta().custom_metadata_map
            self.classes: Sequence[str] = tuple(json.loads(metadata["labels"]))
            self._search = json.loads(metadata.get("search", "null"))
        except UserError:
            raise
        except Exception as error:  # onnxruntime's errors share no base class.
            raise UserError(
                f"{path} is not a file that `export` wrote: {first_line(error)}"
            ) from error
        inputs = self._session.get_overridable_initializers()
        self._width = next((each.shape[1] for each in inputs if each.name == "embeddings"), None)

    def embed(self, names: Sequence[str]) -> Float[np.ndarray, "K D"]:
        raise UserError(
            "an ONNX file has no text tower. Export it with --vocabulary, or with "
            "--open-vocabulary and pass {name: vector}"
        )

    def __call__(self, records: Sequence[Record], table: np.ndarray | None) -> Iterator[Found]:
        if table is not None and table.shape[1] != self._width:
            raise UserError(
                f"the file needs --open-vocabulary, and vectors of {self._width or 'its'} numbers"
            )

        def load(record: Record) -> dict[str, Any]:
            image, extra = read_image(record.image), {} if table is None else {"embeddings": table}
            if self._search:
                found = propose(record, **self._search)
                extra = {"proposals": found.boxes.astype(np.float32)}
            return {"image": image} | extra

        for record, inputs in zip(records, prefetch(load, records), strict=True):
            boxes, scores, labels, *chances = self._session.run(None, inputs)
            pasted = [
                [masks.paste(*each, record.size) for each in zip(own, boxes, strict=True)]
                for own in chances
            ]
            yield Found(boxes, scores, labels, *pasted)
