"""Scores a run's ONNX files on its evaluation set.

python -m tests.acceptance.onnx_scores WORKDIR [float32 float16 int8]
"""

import sys
import tempfile
import time
from pathlib import Path

from ovwsod_jax import Detector, workdir
from ovwsod_jax.cli import main
from ovwsod_jax.data.sources import read_dataset
from ovwsod_jax.evaluation import scoring
from tests.support import scores


def gap(folder, precision="float32"):
    """How far the file's AP at IoU 0.5 is above that in eval.json."""
    config = workdir.read(folder, {}).config
    dataset = read_dataset(config.data.eval, Path(config.data.cache))
    with tempfile.TemporaryDirectory() as scratch:
        file = f"{scratch}/model.onnx"
        options = [f"--workdir={folder}", f"--out={file}", f"--precision={precision}"]
        if config.method == "codet":
            options.append(f"--vocabulary={','.join(dataset.vocabulary)}")
        assert main(["export", *options]) == 0
        detector = Detector.load(file)
    start = time.perf_counter()
    found = [result.found for result in detector.detect(dataset.records)]
    seconds = (time.perf_counter() - start) / len(found)
    ours = scoring.precision(
        dataset, found, detector.classes, config.eval.metric, config.eval.rounded
    )
    name = "AP50" if "AP50" in ours else "mAP"
    theirs = scores(folder)[name]
    print(f"{name} {ours[name]:.2f} in {precision}, {theirs:.2f} in eval; {seconds:.2f} s an image")
    return ours[name] - theirs


if __name__ == "__main__":
    for precision in sys.argv[2:] or ["float32"]:
        gap(Path(sys.argv[1]), precision)
