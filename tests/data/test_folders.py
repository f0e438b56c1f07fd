"""Class folders, and what becomes of bad images."""

import json
import shutil
import unicodedata

import pytest

from ovwsod_jax.data import opening
from ovwsod_jax.data.sources import read_dataset
from ovwsod_jax.errors import UserError
from tests.support import write_image


def tags(source, cache):
    return {record.path.name: record.tags for record in read_dataset(str(source), cache).records}


def test_class_folders(tmp_path, cache):
    root = tmp_path / "my [photos]"
    names = "cat/a.jpg|cat/2019/b.JPG|Cat /c.png|hot dog/d.jpg|_other/e.jpg|loose.jpg|cat/._a.jpg"
    for seed, name in enumerate([*names.split("|"), "__MACOSX/cat/a.jpg", ".cache/x.jpg"]):
        write_image(root / name, seed=seed)
    shutil.copy(root / "cat/a.jpg", root / "hot dog/a copy.jpg")
    (root / "cat/Thumbs.db").touch()
    (root / "cat/round").symlink_to(root)
    (root / "犬").symlink_to(write_image(tmp_path / "dogs/f.jpg", seed=50).parent)
    assert tags(root, cache) == {
        "a.jpg": ("cat", "hot dog"),
        "b.JPG": ("cat",),
        "c.png": ("cat",),
        "d.jpg": ("hot dog",),
        "e.jpg": (),
        "f.jpg": ("犬",),
    }
    assert tags(tmp_path / "dogs", cache) == {"f.jpg": ()}


@pytest.mark.parametrize(
    ("names", "message"),
    [("train/cat val/cat", "holds splits"), ("JPEGImages", "like VOC"), ("", "lists no images")],
)
def test_other_layouts_are_named(names, message, tmp_path, cache):
    for name in names.split():
        write_image(tmp_path / name / "a.jpg")
    with pytest.raises(UserError, match=message):
        tags(tmp_path, cache)


@pytest.mark.parametrize("source", ["a.csv", "a.json", "ImageSets/Main/a.txt"])
def test_bad_images_are_named_counted_and_skipped(source, tmp_path, cache, monkeypatch):
    files = [write_image(tmp_path / f"JPEGImages/{i}.jpg", (64, 64), i) for i in range(30)]
    names = [f"JPEGImages/{file.name}" for file in files]
    rows = [
        {"id": i, "file_name": name, "neg_category_ids": [1] * i} for i, name in enumerate(names)
    ]
    lvis = {"images": [row | {"not_exhaustive_category_ids": []} for row in rows]}
    lvis["categories"] = [{"id": 1, "name": "cat", "frequency": "f", "image_count": 1}]
    (path := tmp_path / source).parent.mkdir(parents=True, exist_ok=True)
    table, ids = "image,tags\n" + ",cat\n".join(names), "\n".join(map(str, range(30)))
    path.write_text({".csv": table, ".json": json.dumps(lvis), ".txt": ids}[path.suffix])
    files[0].unlink()
    files[1].write_text("<html>404</html>")
    files[2].write_bytes(files[2].read_bytes()[:-900])

    for _ in range(2):
        dataset = read_dataset(str(path), cache)
        assert [record.path for record in dataset.records] == files[3:]
        assert all(str(f) in text for f, text in zip(files[:3], dataset.skipped, strict=True))
        assert "truncated" in dataset.skipped[2]
        assert not dataset.federation or len(dataset.federation.absent[0]) == 3
        monkeypatch.setattr(opening, "verify", None)  # The second time nothing is decoded.
    files[3].unlink()
    with pytest.raises(UserError, match=r"4 of the 30 images .* over 10%"):
        read_dataset(str(path), cache)


def test_a_name_with_its_accent_apart(tmp_path, cache):
    write_image(tmp_path / unicodedata.normalize("NFD", "café.jpg"))
    (tmp_path / "a.csv").write_text("image,tags\ncafé.jpg,thé\n", encoding="utf-8")
    assert list(tags(tmp_path / "a.csv", cache).values()) == [("thé",)]
