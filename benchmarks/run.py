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
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

# Both frameworks share the GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
sys.path.insert(0, str(Path(__file__).parent.parent))

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.sharding import Mesh

from benchmarks import cases, codet_cases
from benchmarks.common import Case, Setting
from ovwsod_jax import allocator
from ovwsod_jax.engine.mesh import AXIS, compute_dtype
from ovwsod_jax.errors import first_line
from ovwsod_jax.files import write_json
from ovwsod_jax.ops.compiling import jit

CASES = cases.CASES | codet_cases.CASES


# A row's sides take turns until they have had their repeats, or this many seconds between them.
_ROW_SECONDS = 60


def medians(sides: dict[str, Callable[[], Any]], repeats: int) -> dict[str, float]:
    """In seconds. The sides take turns, so that a busy spell slows them alike."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    while repeats and sum(map(sum, times.values())) < _ROW_SECONDS:
        for name, run in sides.items():
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
        repeats -= 1
    found = {name: statistics.median(each) for name, each in times.items()}
    return found | {"repeats": len(times[name])}


def measure(case: Case, repeats: int, at_its_best: bool) -> dict[str, Any]:
    def baseline(mixed: bool) -> torch.Tensor:
        result = case.baseline(mixed)
        if result.is_cuda:
            torch.cuda.synchronize()
        return result

    sides: dict[str, Callable[[], Any]] = {
        "ours_s": lambda: jax.block_until_ready(case.ours()),
        "baseline_float32_s": functools.partial(baseline, False),
    }
    if at_its_best:
        sides["baseline_bfloat16_s"] = functools.partial(baseline, True)

    ours, theirs, *_ = (run() for run in sides.values())
    expected = case.layout(theirs).detach().cpu().numpy().ravel()
    actual = np.ravel(ours)[: len(expected)]
    difference = float(np.abs(actual - expected).max() / np.abs(expected).max())
    del ours, theirs, actual, expected

    row: dict[str, Any] = medians(sides, repeats)
    if at_its_best and case.compiled:
        torch.compiler.reset()
        try:
            for module in case.compiled:
                module.compile()
            baseline(True)
            row = medians({"baseline_compiled_s": lambda: baseline(True)}, repeats) | row
        except Exception as error:  # It needs a C++ compiler, or Triton, which may be missing.
            row["not_compiled"] = first_line(error)
            print(f"torch.compile failed: {row['not_compiled']}")
    best = min(seconds for name, seconds in row.items() if name.startswith("baseline"))
    return row | {"baseline_s": best, "difference": difference}


def peak_flops(side: int) -> float:
    """Each second, in the best of some large products of the type that our models use here."""
    x, product = jnp.ones((side, side), compute_dtype("auto")), jit(jnp.matmul)
    times = timeit.repeat(lambda: product(x, x).block_until_ready(), repeat=15, number=1)
    return 2 * side**3 / min(times)


def main() -> None:
    allocator.keep_freed_memory()  # As our commands do. It speeds up PyTorch too.
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--json", type=Path, help="write the rows to this file")
    parser.add_argument("--only", nargs="+", choices=CASES)
    parser.add_argument("--size", nargs=2, type=int, metavar=("H", "W"))
    parser.add_argument("--proposals", type=int, default=2000, help="for DANCE and the operations")
    parser.add_argument("--batch", type=int, help="images in a training step")
    parser.add_argument("--repeats", type=int, help="at most; 5 on a CPU and 30 on a GPU")
    parser.add_argument("--best", action="store_true", help="add a GPU's baselines on a CPU too")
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
    peak, versions = peak_flops(8192 if on_gpu else 3072), (jax.__version__, torch.__version__)
    print("{}, {:,.0f} GFLOP/s, jax {}, torch {}".format(device.device_kind, peak / 1e9, *versions))
    titles = "ours, s", "PyTorch, s", "speed-up", "vs float32", "floor, s", "difference"
    print(" " * 22 + "".join(f"{title:>12}" for title in titles))

    rows = []
    for name in args.only or [name for name in CASES if not (on_gpu and "onnx" in name)]:
        case = CASES[name](setting)
        row = measure(case, args.repeats or (30 if on_gpu else 5), on_gpu or args.best)
        ours, theirs = row["ours_s"], row["baseline_s"]
        row |= {
            "flops": case.flops,
            "floor_s": case.flops / peak,
            "images_per_s": case.images / ours,
        }
        print(
            f"{name:22}{ours:12.4f}{theirs:12.4f}{theirs / ours:11.2f}x"
            f"{row['baseline_float32_s'] / ours:11.2f}x"
            f"{row['floor_s']:12.4f}{row['difference']:12.0e}",
            flush=True,
        )
        rows.append({"name": name, "device": device.device_kind} | row)
        del case
        torch.cuda.empty_cache()
        if args.json:
            write_json(args.json, rows)
    # On a GPU our side computes in bfloat16, so it cannot agree as closely.
    if wrong := [row["name"] for row in rows if not row["difference"] < (0.1 if on_gpu else 1e-3)]:
        sys.exit(f"the two sides give different results for {', '.join(wrong)}")


if __name__ == "__main__":
    main()
