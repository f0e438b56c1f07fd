"""gs:// paths, against an emulator of Cloud Storage on loopback."""

import json
import subprocess
import sys

import pytest
from gcp_storage_emulator.handlers import objects
from gcp_storage_emulator.server import create_server

from ovwsod_jax.data.sources import read_dataset
from tests import support
from tests.support import command, finish, run_main, start_pod

pytestmark = pytest.mark.integration


def download(request, response, storage, plain=objects.download):
    """With the generation, as Cloud Storage sends it. TensorStore needs it to rewrite a file."""
    plain(request, response, storage)
    if response.status < 300:
        stored = storage.get_file_obj(request.params["bucket_name"], request.params["object_id"])
        response["x-goog-generation"] = stored["generation"]


@pytest.fixture(scope="module", autouse=True)
def emulator():
    """Each of the four clients is sent there, and none looks for credentials or reports its use."""
    server = create_server("127.0.0.1", port := support.free_port(), True, "bucket")
    host = f"127.0.0.1:{port}"
    addresses = "STORAGE_EMULATOR_HOST CLOUD_STORAGE_EMULATOR_ENDPOINT TENSORSTORE_GCS_HTTP_URL"
    variables = dict.fromkeys(addresses.split(), f"http://{host}")
    variables |= dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"], host)
    variables |= dict.fromkeys(["GCSFS_NO_TELEMETRY", "NO_GCE_CHECK"], "true")
    variables |= {"FSSPEC_GCS_TOKEN": "anon", "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none"}
    variables |= {"GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false", "EPATH_USE_TF": "false"}
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(objects, "download", download)
        for name, value in variables.items():
            patch.setenv(name, value)
        yield
    server.stop()


def python(code, *arguments):
    """In a process of its own, since the clients read their variables when they are imported."""
    start = "import sys; from ovwsod_jax.files import *; paths = list(map(as_path, sys.argv[1:]))\n"
    line = [sys.executable, "-c", start + code, *map(str, arguments)]
    return subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_the_emulator_lets_tensorstore_rewrite_a_file():
    """A checkpoint does so only if its writes happen not to be gathered into one."""
    code = """
import tensorstore
for key in "ab":
    store = tensorstore.KvStore.open({"driver": "ocdbt", "base": sys.argv[1]}).result()
    store.write(key, "").result()
print(store.list().result())
"""
    assert "[b'a', b'b']" in finish([python(code, "gs://bucket/rewritten/")])[0]


def test_a_pod_with_everything_in_a_bucket(recipes, cache, tmp_path):
    _, overrides = recipes["dance"]
    local = support.train("dance_quickstart", tmp_path / "local", overrides)
    table, weights = read_dataset(overrides["data.train"], cache).source, overrides["model.weights"]
    pairs = table.parent, "gs://bucket/photos", weights, "gs://bucket/weights"
    finish([python("copy_below(*paths[:2]); copy_below(*paths[2:])", *pairs)])
    remote = overrides | {
        "data.cache": "gs://bucket/cache",
        "data.train": f"{pairs[1]}/{table.name}",
    }
    remote |= dict.fromkeys(["model.weights", "heatmaps.weights"], f"{pairs[3]}/model.safetensors")
    finish(start_pod(*command("gs://bucket/run", remote), devices=1))

    # A save that was cut short has its final name there, but no seal.
    finish([python("paths[0].unlink()", "gs://bucket/run/checkpoints/10/commit_success.txt")])
    assert "resuming after step 8" in run_main(*command("gs://bucket/run", remote))
    for name in ("metrics.jsonl", "eval.json"):
        finish([python("copy(*paths)", f"gs://bucket/run/{name}", tmp_path / name)])
    support.assert_trees_close(support.logged(tmp_path), support.logged(local), 1e-4)
    support.assert_trees_close(support.scores(tmp_path), support.scores(local), 0.1)
    photo = read_dataset(overrides["data.train"], cache).records[0].path
    run_main("predict", "--workdir=gs://bucket/run", f"--out={tmp_path}", photo)
    assert json.loads((tmp_path / "detections.json").read_text())


def test_each_kind_of_data_set(cache, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    sources = [read_dataset(f"scenes://{name}/7", cache) for name in ("test", "coco_test")]
    roots = sources[0].source.parents[2], sources[1].source.parent
    remote = [f"gs://bucket/{i}/{sources[i].source.relative_to(roots[i])}" for i in range(2)]
    finish(
        [python("for i in 0, 1: copy_below(paths[i], paths[2] / str(i))", *roots, "gs://bucket")]
    )
    code = """
from data_prep import pack
from ovwsod_jax.data.images import read_image
from ovwsod_jax.data.sources import read_dataset
pack.main([sys.argv[1], "--out=gs://bucket/packed"])
for source in *sys.argv[1:], "gs://bucket/packed/test.array_record":
    found = read_dataset(source, as_path("gs://bucket/cache"))
    last = found.records[-1]
    print(found.digest, found.read_objects(last).boxes.sum(), read_image(last.image).sum())
"""
    lines = finish([python(code, *remote)])[0].splitlines()
    assert lines[1] == lines[2] == lines[3] and lines[1].startswith(sources[0].digest)


def test_the_lease_keeps_a_run_out_until_its_holder_is_dead():
    code = """
import time
from ovwsod_jax import lock
lock._BEAT_SECONDS = 0.2
with lock.hold(paths[0]):
    print("held", flush=True)
    time.sleep(int(sys.argv[2]))
"""
    holder = python(code, "gs://bucket/locked", 60)
    assert holder.stdout.readline() == "held\n"
    assert "another run is using" in finish([python(code, "gs://bucket/locked", 0)], 1)[0]
    holder.kill()
    finish([holder], -9)
    assert "held" in finish([python(code, "gs://bucket/locked", 0)])[0]
