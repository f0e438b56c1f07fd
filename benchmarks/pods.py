"""The table of docs/pods.md: each paper config's step, lowered for pods that need not be present.

python benchmarks/pods.py [config ...]
"""

import contextlib
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from ovwsod_jax import checking, settings

CONFIGS = (
    "dance_voc07 dance_voc12 dance_coco14 dance_coco17 "
    "codet_ovcoco codet_ovlvis_r50 codet_ovlvis_swinb codet_ovlvis_eva02l"
).split()
DEVICES = (8, 64, 256)


def row(name: str, devices: int) -> list[str]:
    """The worst of the stages, without FSDP and with it."""
    worst = []
    for fsdp in ("false", "true"):
        config = settings.load(name, {"train.fsdp": fsdp})
        settings.scale(config, factor := max(devices // config.train.batch_size, 1))
        with contextlib.redirect_stdout(sys.stderr):
            stages = list(checking.estimates(config, devices, ["tpu"]))
        sizes = [(each.state, each.memory, each.exchanged) for each in stages]
        worst.append([max(column) / 1e9 for column in zip(*sizes, strict=True)])
    pairs = [f"{plain:.2f} / {sharded:.2f}" for plain, sharded in zip(*worst, strict=True)]
    return [f"`{name}`", str(devices), str(factor), *pairs]


if __name__ == "__main__":
    for name in sys.argv[1:] or CONFIGS:
        for devices in DEVICES:
            print(f"| {' | '.join(row(name, devices))} |", flush=True)
