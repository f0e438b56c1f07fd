"""The installed command, away from the repository. `make wheel` runs this on a built wheel."""

import importlib.metadata
import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import flags, write_image

pytestmark = pytest.mark.integration


def test_the_installed_command(tiny, tmp_path):
    def ovwsod(*arguments):
        subprocess.run(
            [Path(sys.executable).with_name("ovwsod"), *arguments], cwd=tmp_path, check=True
        )

    ovwsod("train", "--config=dance_quickstart", "--workdir=run", *flags(tiny | {"data.eval": ""}))
    ovwsod("export", "--workdir=run", "--out=model.onnx")
    found = []
    for model in ("run", "model.onnx"):
        ovwsod(
            "predict", f"--model={model}", "--out=found", write_image(tmp_path / "a.png", (84, 112))
        )
        found.append(json.loads((tmp_path / "found/detections.json").read_text())[0])
    assert found[0]["box"] == pytest.approx(found[1]["box"], abs=0.5)


def test_it_installs_one_package():
    tops = {file.parts[0] for file in importlib.metadata.files("ovwsod_jax")}
    assert all("ovwsod_jax" in name for name in tops - {".."})
