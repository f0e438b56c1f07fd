"""Small helpers that several test files share."""

import collections
import io
import json
import os
import pickle
import socket
import subprocess
import sys
import time
import types
import zipfile
from concurrent import futures
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from jax.sharding import Mesh
from PIL import Image
from safetensors.numpy import save_file
from tokenizers.pre_tokenizers import ByteLevel

from ovwsod_jax import cli
from ovwsod_jax.engine import checkpoints
from ovwsod_jax.engine.mesh import AXIS

MAIN = Path(__file__).parent.parent / "main.py"
TIMINGS = ("images_per_second", "input_wait")


def assert_relative(actual, expected, tolerance):
    """The largest difference, over the largest expected value, is within `tolerance`."""
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def assert_trees_close(actual, expected, tolerance):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 0, tolerance), actual, expected)


def mesh_of(devices):
    return Mesh(np.array(jax.devices("cpu")[:devices]), (AXIS,))


def random_boxes(rng, count, height, width):
    corners = np.sort(rng.uniform(0, (width, height), (count, 2, 2)), axis=1)
    return corners.reshape(count, 4).astype(np.float32)


def pad_with_nan(array, *extra):
    widths = [(0, n) for n in extra] + [(0, 0)] * (array.ndim - len(extra))
    return np.pad(array, widths, constant_values=np.nan)


def write_image(path, size=(30, 40), seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8)).save(path)
    return path


def write_tiny_dinov2(folder, width=64, depth=2):
    """Random weights in the layout of transformers."""
    shapes = {
        "embeddings.cls_token": (1, 1, width),
        "embeddings.position_embeddings": (1, 37 * 37 + 1, width),
    }
    layers = {"embeddings.patch_embeddings.projection": (width, 3, 14, 14), "layernorm": (width,)}
    for i in range(depth):
        block = {f"attention.attention.{n}": (width, width) for n in ("query", "key", "value")}
        block |= {"attention.output.dense": (width, width), "norm1": (width,), "norm2": (width,)}
        block |= {"mlp.fc1": (4 * width, width), "mlp.fc2": (width, 4 * width)}
        layers |= {f"encoder.layer.{i}.{name}": shape for name, shape in block.items()}
        shapes |= {f"encoder.layer.{i}.layer_scale{j}.lambda1": (width,) for j in (1, 2)}
    return _write_random(folder, shapes, layers)


def write_tiny_clip(folder, width=32):
    """A text tower with random weights, and a tokenizer that spells words out."""
    letters = sorted(ByteLevel.alphabet())
    tokens = [*letters, *(f"{x}</w>" for x in letters), "<|startoftext|>", "<|endoftext|>"]
    (folder / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(tokens)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    text = dict(vocab_size=len(tokens), hidden_size=width, intermediate_size=2 * width)
    text |= dict(num_hidden_layers=1, num_attention_heads=2, max_position_embeddings=40)
    text |= dict(bos_token_id=len(tokens) - 2, eos_token_id=len(tokens) - 1)
    (folder / "config.json").write_text(json.dumps({"model_type": "clip", "text_config": text}))
    shapes = {
        "text_model.embeddings.token_embedding.weight": (len(tokens), width),
        "text_model.embeddings.position_embedding.weight": (40, width),
        "text_projection.weight": (width, width),
    }
    block = {f"self_attn.{n}_proj": (width, width) for n in ("q", "k", "v", "out")}
    block |= {"layer_norm1": (width,), "layer_norm2": (width,)}
    block |= {"mlp.fc1": (2 * width, width), "mlp.fc2": (width, 2 * width)}
    layers = {f"text_model.encoder.layers.0.{name}": shape for name, shape in block.items()}
    return _write_random(folder, shapes, layers | {"text_model.final_layer_norm": (width,)})


def _write_random(folder, shapes, layers):
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    rng = np.random.default_rng(0)
    tensors = {
        name: rng.normal(len(shape) == 1 and "bias" not in name, 0.05, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    save_file(tensors, folder / "model.safetensors")
    return folder


def write_pth(path, content):
    """As `torch.save` writes it, with arrays for tensors. An acceptance test uses the real one."""
    torch, utils = types.ModuleType("torch"), types.ModuleType("torch._utils")
    torch.FloatStorage = type("FloatStorage", (), {"__module__": "torch"})
    utils._rebuild_tensor_v2 = type("_rebuild_tensor_v2", (), {"__module__": "torch._utils"})

    class Pickler(pickle.Pickler):
        def reducer_override(self, value):
            if not isinstance(value, np.ndarray):
                return NotImplemented
            value = np.array(value, np.float32, order="C")
            fields = memoryview(value), 0, value.shape, tuple(s // 4 for s in value.strides)
            return utils._rebuild_tensor_v2, (*fields, False, collections.OrderedDict())

        def persistent_id(self, value):
            if isinstance(value, memoryview):
                key = str(len(archive.filelist))
                archive.writestr(f"archive/data/{key}", value.tobytes())
                return "storage", torch.FloatStorage, key, "cpu", value.nbytes // 4

    fakes, pickled = {"torch": torch, "torch._utils": utils}, io.BytesIO()
    with zipfile.ZipFile(path, "w") as archive, mock.patch.dict(sys.modules, fakes):
        Pickler(pickled, 2).dump(content)
        archive.writestr("archive/data.pkl", pickled.getvalue())
    return path


def imported(config, tensors, folder, overrides=None, *options):
    """The work directory that `import` makes of a checkpoint with these tensors."""
    file = write_pth(folder / "model.pth", {"model": tensors, "iteration": 7})
    arguments = f"--config={config}", f"--checkpoint={file}", f"--workdir={folder / 'run'}"
    assert cli.main(["import", *arguments, *flags(overrides or {}), *options]) == 0
    return folder / "run"


def drawn_tensors(values):
    """The weights of a reference file that is too large to store them."""
    rng, tensors = np.random.RandomState(int(values["rng_state"])), {}
    for name, shape, mean, std in zip(
        *(values[f"param_{field}"] for field in ("names", "shapes", "mean", "std")), strict=True
    ):
        tensors[str(name)] = (mean + std * rng.standard_normal(shape[shape > 0])).astype(np.float32)
    return tensors


def under(values, prefix):
    """The arrays whose names start so, with float16 ones as float32."""
    own = {k.removeprefix(prefix): v for k, v in values.items() if k.startswith(prefix)}
    return {k: v.astype(np.float32) if v.dtype == np.float16 else v for k, v in own.items()}


def flags(overrides):
    return [f"--config.{name}={value}" for name, value in overrides.items()]


def start_main(*arguments, devices=1, **options):
    """main.py in a process of its own, as a user runs it."""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
    command = [sys.executable, MAIN, *map(str, arguments)]
    pipe = subprocess.PIPE
    return subprocess.Popen(
        command, env=environment, stdout=pipe, stderr=pipe, text=True, **options
    )


def run_main(*arguments, devices=1):
    process = start_main(*arguments, devices=devices)
    out, errors = process.communicate()
    assert process.returncode == 0, errors
    return out + errors


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def start_pod(*arguments, processes=2, devices=2, own=lambda process: ()):
    """main.py in several processes on loopback. `own` gives arguments for one of them."""
    pod = "--distributed", f"--coordinator=127.0.0.1:{free_port()}", f"--processes={processes}"
    return [
        start_main(*arguments, *pod, f"--process={i}", *own(i), devices=devices)
        for i in range(processes)
    ]


def finish(processes, status=0, seconds=900):
    """What each printed, once all have ended with `status`, or with None in any way."""
    with futures.ThreadPoolExecutor() as pool:
        try:
            outputs = list(pool.map(lambda p: "".join(p.communicate(timeout=seconds)), processes))
        finally:
            for process in processes:
                process.kill()
    assert all(status in (None, p.returncode) for p in processes), "\n".join(outputs)
    return outputs


def wait_for(condition, processes):
    while not condition():
        assert all(p.poll() is None for p in processes), finish(processes, None, 90)
        time.sleep(0.005)


def command(workdir, overrides, config="dance_quickstart"):
    return [f"--config={config}", f"--workdir={workdir}", *flags(overrides)]


def train(config, workdir, overrides, devices=1):
    run_main(f"--config={config}", f"--workdir={workdir}", *flags(overrides), devices=devices)
    return workdir


def scores(workdir):
    return json.loads((workdir / "eval.json").read_text())


def logged(workdir):
    """The lines of metrics.jsonl, timings aside."""
    lines = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    return [{k: v for k, v in line.items() if k not in TIMINGS} for line in lines]


def losses(workdir):
    return [{k: v for k, v in line.items() if k.startswith("loss")} for line in logged(workdir)]


def final_params(workdir):
    return checkpoints.restore_params(workdir, checkpoints.latest_step(workdir))
