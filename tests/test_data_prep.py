import http.server
import io
import json
import tarfile
import threading
import zipfile
from dataclasses import replace

import numpy as np
import pytest

from data_prep import cc3m, download, objects365, split_ovcoco, split_ovlvis
from ovwsod_jax.data import class_names
from ovwsod_jax.data.records import Record, tidy
from ovwsod_jax.data.sources import read_dataset
from tests.support import write_image

CONTENT = np.random.default_rng(0).bytes(200_000)


def archive(address, name):
    buffer = io.BytesIO()
    if address.endswith(".zip"):
        with zipfile.ZipFile(buffer, "w") as members:
            members.writestr(name, CONTENT)
    else:
        with tarfile.open(fileobj=buffer, mode="w") as members:
            member = tarfile.TarInfo(name)
            member.size = len(CONTENT)
            members.addfile(member, io.BytesIO(CONTENT))
    return buffer.getvalue()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, start = self.server, int(self.headers["Range"][6:-1])
        server.starts.append(start)
        body = server.files[self.path[1:]][start if server.ranges else 0 :]
        self.send_response((206 if server.ranges else 200) if body else 416)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: server.cut_after])
        server.cut_after = None

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        addresses = [address for *_, own in download.DATASETS.values() for address in own]
        server.files = {address: archive(address, f"{address}.bin") for address in addresses}
        server.starts, server.ranges, server.cut_after = [], True, None
        options = [f"--root={tmp_path / 'root'}", f"--mirror=http://127.0.0.1:{server.server_port}"]
        server.download = lambda name: download.main([name, *options])
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(("name", "ranges"), [("coco2017", True), ("voc2007", False)])
def test_a_download_continues(server, tmp_path, name, ranges):
    server.cut_after, server.ranges = 70_000, ranges
    with pytest.raises(SystemExit, match="Run this again to continue"):
        server.download(name)
    server.download(name)
    server.download(name)
    _, folder, addresses = download.DATASETS[name]
    assert server.starts == [0, 70_000] + [0] * (len(addresses) - 1)
    for address in addresses:
        assert (tmp_path / "root" / folder / f"{address}.bin").read_bytes() == CONTENT
    assert {file.suffix for file in (tmp_path / "root/downloads").iterdir()} == {".done"}


def test_a_bad_archive_is_refused_and_fetched_again(server, tmp_path):
    (address,) = download.DATASETS["voc2012"][2]
    whole = server.files[address]
    for bad in (b"<html>Moved</html>", archive(address, "../outside.bin")):
        server.files[address] = bad
        with pytest.raises(SystemExit, match="is damaged"):
            server.download("voc2012")
    assert not (tmp_path / "outside.bin").exists()
    # One that arrived whole, but was not unpacked, is not sent twice.
    server.files[address] = whole
    (tmp_path / "root/downloads" / address.partition("/")[2]).write_bytes(whole)
    server.download("voc2012")
    assert (tmp_path / "root" / f"{address}.bin").read_bytes() == CONTENT


def test_the_ovcoco_split(tmp_path):
    base, novel = set(class_names.OVCOCO_BASE), set(class_names.OVCOCO_NOVEL)
    assert (len(base), len(novel), len(base | novel)) == (48, 17, 65)
    assert base | novel < set(class_names.COCO)
    names, shown = [*sorted(base | novel), "stop sign"], [["person", "cat"], ["cat"], ["stop sign"]]
    content = {
        "images": [{"id": i, "file_name": f"{i}.jpg"} for i in range(3)],
        "categories": [{"id": i, "name": name} for i, name in enumerate(names)],
        "annotations": [
            {"image_id": i, "category_id": names.index(name), "bbox": [1, 1, 5, 5]}
            for i, own in enumerate(shown)
            for name in own
        ],
    }
    for i in range(3):
        write_image(tmp_path / f"coco/val2017/{i}.jpg")
    (source := tmp_path / "coco/instances_val2017.json").write_text(json.dumps(content))
    split_ovcoco.main([str(source), str(source), f"--out={tmp_path / 'else/where'}"])
    train, val = (read_dataset(str(p), tmp_path) for p in sorted(tmp_path.glob("else/where/*")))
    assert [record.tags for record in train.records] == [("person",)]
    assert [record.tags for record in val.records] == [("cat", "person"), ("cat",)]
    assert train.vocabulary == val.vocabulary == tuple(names)


def test_the_ovlvis_split(real_data, tmp_path):
    source = real_data / "lvis/lvis_val_with_images.json"
    split_ovlvis.main([str(source), f"--out={tmp_path}"])
    whole, base = (read_dataset(str(p), tmp_path) for p in (source, *tmp_path.glob("*.json")))
    (rare,) = set(whole.classes) - set(base.classes)
    assert whole.federation.frequency[rare] == "r" and base.federation == whole.federation
    assert [r.digest for r in base.records] == [r.digest for r in whole.records]
    with pytest.raises(SystemExit, match="not an LVIS file"):
        split_ovlvis.main([str(real_data / "coco/annotations/instances_val2017.json")])


@pytest.mark.parametrize(
    ("header", "name"), [("", "{1}.jpg"), ("caption\turl\r\n", "00000/{0:09}.jpg")]
)
def test_cc3m(tmp_path, capsys, header, name):
    texts = ['"a cat , open quote', "missing", "broken", "café \u2028 dogs", "cut short"]
    (source := tmp_path / "train.tsv").write_text(
        header + "".join(f"{t}\thttp://a/b\n" for t in texts)
    )
    files = [
        write_image(tmp_path / "images" / name.format(i, i + 1), (30 + i, 40), i) for i in range(5)
    ]
    files[1].unlink()
    files[2].write_text("<html>Not found</html>")
    files[4].write_bytes(files[4].read_bytes()[:900])
    cc3m.main([str(source), str(tmp_path / "images")])
    assert "2 images; skipped 1 missing and 2 unreadable" in capsys.readouterr().out
    expected = [
        replace(Record.of(files[i].stem, files[i]), captions=(tidy(texts[i]),)) for i in (0, 3)
    ]
    files[0].unlink()  # The table alone is read.
    assert list(read_dataset(str(tmp_path / "captions.csv"), tmp_path).records) == expected
    source.write_text("Exported captions\t\n" + source.read_text())
    with pytest.raises(SystemExit, match="line 1: expected a caption, a tab and a URL"):
        cc3m.main([str(source), str(tmp_path / "images")])
    assert len(read_dataset(str(tmp_path / "captions.csv"), tmp_path).records) == 2
    write_image(tmp_path / "images/0.jpg")
    with pytest.raises(SystemExit, match="cannot tell the line"):
        cc3m.main([str(source), str(tmp_path / "images")])


def test_objects365(tmp_path, capsys):
    content = {
        "images": [{"id": i, "file_name": f"images/v1/patch{i}/o365_{i}.jpg"} for i in range(2)],
        "categories": [{"id": 1, "name": "Campel"}, {"id": 2, "name": "Person"}],
        "annotations": [{"image_id": i, "category_id": 1, "bbox": [1, 1, 5, 5]} for i in range(2)],
    }
    (source := tmp_path / "val.json").write_text(json.dumps(content))
    write_image(tmp_path / "val/patch1/o365_1.jpg")
    objects365.main([str(source), str(tmp_path / "val")])
    assert "1 images; 1 are missing" in capsys.readouterr().out
    dataset = read_dataset(str(tmp_path / "val_fixed.json"), tmp_path)
    assert dataset.vocabulary == ("Camel", "Person") and dataset.records[0].tags == ("Camel",)
