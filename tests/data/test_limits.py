"""Input past a limit is refused in one line, within a cap on memory and time."""

import json
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import scipy.io

from tests.support import write_image

CODE = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
from pathlib import Path
from ovwsod_jax.data import proposal_files, sources
from ovwsod_jax.errors import UserError
try:
    dataset = sources.read_dataset(sys.argv[1], Path("cache"))
    dataset.load_masks and dataset.load_masks()
    proposal_files.open_proposals(Path("."), dataset)(dataset.records[0])
except UserError as error:
    sys.exit(str(error))
"""
OBJECT = {"image_id": 1, "category_id": 1, "bbox": [1, 1, 2, 2]}


def coco(annotations):
    images, names = [{"id": 1, "file_name": "a.jpg"}], [{"id": 1, "name": "cat"}]
    return json.dumps({"images": images, "categories": names, "annotations": annotations})


def huge_png():
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    header = struct.pack(">4sIIBBBBB", b"IHDR", 60_000, 60_000, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(b"IDAT" + zlib.compress(bytes(999)))


ENTITIES = "".join(f'<!ENTITY e{i + 1} "{f"&e{i};" * 10}">' for i in range(12))
MASK = {"segmentation": {"size": [10**6, 10**6], "counts": "0"}}
CASES = {
    "limit of 256000000 pixels": ("a.csv", "image,tags\nhuge.png,cat"),
    "100,001 proposals": ("a.csv", "image,tags\na.jpg,cat"),
    "10,001 objects": ("a.json", coco([OBJECT] * 10_001)),
    "a mask has 1,000,000,000,000 pixels": ("a.json", coco([OBJECT | MASK])),
    "25,001 classes": ("a.csv", "image,tags\n" + "".join(f"{i}.jpg,t{i}\n" for i in range(25_001))),
    "nested too deeply": ("a.json", "[" * 10**6),
    "line 1: expected an object": ("a.jsonl", '{"a":' * 10**6),
    "line 2: field larger than": ("a.csv", "image,caption\na.jpg," + "x" * 10**6),
    "not readable XML": (
        "Annotations/a.xml",
        f'<!DOCTYPE a [<!ENTITY e0 "x">{ENTITIES}]><a>&e12;</a>',
    ),
}


@pytest.mark.parametrize("message", CASES)
def test_refused(message, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # Its buffers for each core count as memory.
    name, text = CASES[message]
    for folder in ("Annotations", "ImageSets/Main"):
        (tmp_path / folder).mkdir(parents=True)
    for image in ("a.jpg", "JPEGImages/a.jpg"):
        write_image(tmp_path / image)
    (tmp_path / name).write_text(text)
    (tmp_path / "huge.png").write_bytes(huge_png())
    (tmp_path / "ImageSets/Main/a.txt").write_text("a")
    scipy.io.savemat(tmp_path / "a.mat", {"boxes": np.tile([1, 1, 9, 9], (100_001, 1))})

    line = [sys.executable, "-c", CODE, "ImageSets/Main/a.txt" if "xml" in name else name]
    result = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1 and message in result.stderr and result.stderr.count("\n") == 1
