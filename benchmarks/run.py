"""Times our code beside PyTorch, on one GPU if there is one, else on the CPU.

    python benchmarks/run.py --json=timings.json

It needs no download and no data. docs/speed.md has the method and the figures.
"""

import argparse
import functools
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

# Both frameworks share the GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
sys.path.insert(0, str(Path(__file__).parent.parent))

import jax
import numpy as np
import torch
from jax.sharding import Mesh

from benchmarks import cases, codet_cases
from benchmarks.common import Case, Setting
from ovwsod_jax.engine.mesh import AXIS
from ovwsod_jax.files import write_json

CASES = cases.CASES | codet_cases.CASES


def measure(case: Case, on_gpu: bool, repeats: int) -> dict[str, float]:
    """Median seconds. The sides take turns, so that a busy spell slows them alike."""

    def baseline(mixed: bool) -> torch.Tensor:
        result = case.baseline(mixed)
        if on_gpu:
            torch.cuda.synchronize()
        return result

    sides: dict[str, Callable[[], Any]] = {
        "ours_s": lambda: jax.block_until_ready(case.ours()),
        "baseline_float32_s": functools.partial(baseline, False),
    }
    if on_gpu:
        sides["baseline_bfloat16_s"] = functools.partial(baseline, True)

    ours, theirs, *_ = (run() for run in sides.values())
    expected = case.layout(theirs).detach().cpu().numpy().ravel()
    actual = np.ravel(ours)[: len(expected)]
    difference = float(np.abs(actual - expected).max() / np.abs(expected).max())
    del ours, theirs, actual, expected

    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(repeats):
        for name, run in sides.items():
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(each) for name, each in times.items()}
    best = min(seconds for name, seconds in medians.items() if name != "ours_s")
    return medians | {"baseline_s": best, "difference": difference}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--json", type=Path, help="write the rows to this file")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=CASES,
    )
    parser.add_argument("--size", nargs=2, type=int, metavar=("H", "W"))
    parser.add_argument("--proposals", type=int, default=2000, help="for DANCE and the operations")
    parser.add_argument("--batch", type=int, help="images in a training step")
    parser.add_argument("--repeats", type=int, help="5 on a CPU and 30 on a GPU")
    args = parser.parse_args()

    device = jax.devices()[0]
    on_gpu = device.platform == "gpu"
    if on_gpu != torch.cuda.is_available():
        sys.exit(
            "only one of JAX and PyTorch sees a GPU; to time the CPU, set CUDA_VISIBLE_DEVICES="
        )
    torch.backends.cudnn.benchmark = True
    mesh, target = Mesh(np.array([device]), (AXIS,)), torch.device("cuda" if on_gpu else "cpu")
    setting = Setting(mesh, target, args.size and tuple(args.size), args.proposals, args.batch)
    print(f"{device.device_kind}, jax {jax.__version__}, torch {torch.__version__}")
    print(f"{'':20}{'ours, s':>10}{'PyTorch, s':>12}{'speed-up':>10}{'difference':>12}")

    rows = []
    for name in args.only or [name for name in CASES if not (on_gpu and "onnx" in name)]:
        row = measure(CASES[name](setting), on_gpu, args.repeats or (30 if on_gpu else 5))
        ours, theirs = row["ours_s"], row["baseline_s"]
        print(f"{name:20}{ours:10.4f}{theirs:12.4f}{theirs / ours:9.2f}x{row['difference']:12.0e}")
        rows.append({"name": name, "device": device.device_kind} | row)
        if args.json:
            write_json(args.json, rows)
    # On a GPU our side computes in bfloat16, so it cannot agree as closely.
    if wrong := [row["name"] for row in rows if not row["difference"] < (0.1 if on_gpu else 1e-3)]:
        sys.exit(f"the two sides give different results for {', '.join(wrong)}")


if __name__ == "__main__":
    main()
