"""The launch scripts, against stand-ins for gcloud, sbatch and srun."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
ODD = ["--workdir=gs://b/my run", '--config.text.prompt=it\'s $(a) `b` "{}"; é\n']
# Logs its arguments. A launch ends as the first line of `fates` says, and leaves that state.
FAKE = """
import json, pathlib, subprocess, sys
here, words = pathlib.Path(__file__).parent, sys.argv[1:]
with (here / "calls").open("a") as calls:
    print(json.dumps([pathlib.Path(__file__).name, *words]), file=calls)
state = here / "state"
if words[-1].startswith("--wrap="):
    subprocess.run(["sh", "-c", words[-1].removeprefix("--wrap=")], check=True)
elif words[3] == "list":
    print(state.read_text() if state.exists() else "")
elif words[3] in ("create", "delete"):
    state.write_text("READY" * (words[3] == "create"))
elif "--command=exec" in " ".join(words):
    (status, after, text), *rest = json.loads((here / "fates").read_text())
    (here / "fates").write_text(json.dumps(rest))
    state.write_text(after)
    print(text)
    sys.exit(status)
"""


@pytest.fixture
def launch(tmp_path):
    for name in ("gcloud", "sbatch", "srun", "git"):
        (tmp_path / name).write_text(f"#!{sys.executable}{FAKE}")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "calls").touch()
    own = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "TPU": "t",
        "ZONE": "z",
        "SETTLE_SECONDS": "0",
    }

    def run(script, *arguments, fates=()):
        (tmp_path / "fates").write_text(json.dumps(fates))
        line = [ROOT / "launch" / script, *arguments]
        result = subprocess.run(line, env=os.environ | own, capture_output=True, text=True)
        return result, list(map(json.loads, (tmp_path / "calls").read_text().splitlines()))

    return run


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="ShellCheck is not installed")
def test_shellcheck():
    scripts = [*ROOT.glob("launch/*.sh"), ROOT / ".ci/run"]
    result = subprocess.run(
        ["shellcheck", "-x", *scripts], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("line", ["gpu.sh", "slurm.sh", "tpu.sh keep", "tpu.sh run"])
def test_a_dry_run_runs_nothing(launch, line):
    script, *verb = line.split()
    result, calls = launch(script, "--dry-run", *verb, *ODD)
    assert (result.returncode, calls) == (0, [])
    assert "--platform=" in result.stdout
    assert ("--distributed" in result.stdout) == (script != "gpu.sh")


def test_arguments_reach_a_slurm_task_unchanged(launch):
    _, (sbatch, srun) = launch("slurm.sh", *ODD)
    assert "--signal=TERM@300" in sbatch
    assert srun[-4:] == [*ODD, "--platform=gpu", "--distributed"]


def test_a_slice_is_made_again_after_each_preemption(launch):
    fates = [(255, "PREEMPTED", ""), (0, "PREEMPTED", "stopped by SIGTERM"), (0, "READY", "done")]
    result, calls = launch("tpu.sh", "keep", *ODD, fates=fates)
    verbs = [call[4] for call in calls if call[0] == "gcloud" and call[4] != "list"]
    assert result.returncode == 0 and verbs == ["create", "scp", "ssh", "ssh", "delete"] * 3
    remote = calls[-2][-2].removeprefix("--command=exec ")
    echo = [sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[2:4]))"]
    assert (
        json.loads(subprocess.check_output(["bash", "-c", f"{shlex.join(echo)} {remote}"])) == ODD
    )


@pytest.mark.parametrize(("workdir", "status"), [("gs://b/run", 1), ("run", 2)])
def test_a_fault_of_the_run_is_not_tried_again(launch, workdir, status):
    result, calls = launch("tpu.sh", "keep", f"--workdir={workdir}", fates=[(1, "READY", "error")])
    assert result.returncode == status and not any("delete" in call for call in calls)
