"""Packed and TFDS data sets give the examples of the files that they came from."""

import dataclasses
import io
import shutil

import numpy as np
import pytest
from PIL import Image

from data_prep import pack
from ovwsod_jax import settings
from ovwsod_jax.data import masks, packs
from ovwsod_jax.data.images import read_image
from ovwsod_jax.data.sources import read_dataset
from ovwsod_jax.engine import method as methods
from ovwsod_jax.errors import UserError
from tests.support import assert_trees_close, flags

LISTS = ("neg_category_ids", "not_exhaustive_category_ids")


def batches(name, overrides):
    config = settings.load(name, {key: str(value) for key, value in overrides.items()})
    training = methods.read(config)
    method = methods.create(config, training.classes)
    for split, dataset in training.splits.items():
        method.prepare(dataset, split)
    return training.digest, [method.batches()(step, 0, 1) for step in (0, 9)]


def assert_same_data(actual, expected, tolerance=0):
    assert (actual.classes, actual.digest) == (expected.classes, expected.digest)
    assert actual.metrics == expected.metrics
    for ours, theirs in zip(actual.records, expected.records, strict=True):
        assert dataclasses.replace(ours, file=theirs.file, packed=None) == theirs
        np.testing.assert_array_equal(read_image(ours.image), read_image(theirs.image))
        a, b = actual.read_objects(ours), expected.read_objects(theirs)
        assert (a.names, a.difficult.tolist()) == (b.names, b.difficult.tolist())
        np.testing.assert_allclose(a.boxes, b.boxes, 0, tolerance)


@pytest.mark.parametrize("name", ["dance_quickstart", "codet_quickstart"])
def test_a_pack_needs_nothing_else(name, tiny, tiny_codet, tmp_path, capsys):
    overrides = tiny if "dance" in name else tiny_codet
    pack.main([f"--config={name}", f"--out={tmp_path / 'out'}", *flags(overrides)])
    assert "--config.data.train=" in capsys.readouterr().out
    moved = shutil.move(tmp_path / "out", tmp_path / "moved")
    own = {f"data.{path.stem}": path for path in moved.glob("*.array_record")}
    digest, packed = batches(name, overrides | own | {"data.cache": tmp_path / "empty"})
    expected = batches(name, overrides)
    assert digest == expected[0] and not (tmp_path / "empty").exists()
    assert_trees_close(packed, expected[1], 0)


def test_lvis_keeps_its_masks_and_federation(real_data, tmp_path, monkeypatch):
    monkeypatch.setattr(packs, "_FEWEST_IMAGES", 7)
    monkeypatch.setattr(packs, "_ROWS", 5)
    source = read_dataset(str(real_data / "lvis/lvis_val_with_images.json"), tmp_path)
    packs.write_pack(source, tmp_path / "a.array_record")
    packed = read_dataset(str(tmp_path / "a.array_record"), tmp_path)
    assert_same_data(packed, source)
    assert (packed.federation, packed.categories) == (source.federation, source.categories)
    np.testing.assert_equal(*(list(each.load_masks().values()) for each in (packed, source)))


def test_tags_need_no_objects_and_damage_is_named(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    pack.main([str(read_dataset("scenes://test/5", cache).source), f"--out={tmp_path}"])
    (objects,), (images,) = (tmp_path.glob(f"*/{name}*") for name in ("objects", "images"))
    objects.unlink()
    dataset = read_dataset(str(tmp_path / "test.array_record"), cache)
    assert len(dataset.tagged) == 5 and dataset.voc_year and dataset.split == "test"
    with pytest.raises(UserError, match="is not the description"):
        read_dataset(str(images), cache)
    images.write_bytes(images.read_bytes()[:5000])
    with pytest.raises(UserError, match=f"{images.name} is missing or damaged"):
        read_image(dataset.records[0].image)


@pytest.fixture
def as_tfds(cache, monkeypatch):
    """Prepares a data set as TFDS's own builders do, and gives its address."""
    monkeypatch.setenv("TFDS_DATA_DIR", str(cache / "tfds"))
    tfds = pytest.importorskip("tensorflow_datasets")
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    tfds.core.visibility.set_availables([tfds.core.visibility.DatasetType.TFDS_PUBLIC])
    kinds = tfds.features

    def prepare(dataset, layout):
        names = list(dataset.vocabulary)
        label, hard = (
            kinds.ClassLabel(names=names),
            "is_difficult" if layout == "voc" else "is_crowd",
        )
        features = {"image": kinds.Image(), "image/filename": kinds.Text(), "image/id": np.int64}
        objects = {"label": label, "bbox": kinds.BBoxFeature(), hard: np.bool_, "area": np.int64}
        if layout == "voc":
            del features["image/id"], objects["area"]
        elif layout == "lvis":
            del features["image/filename"], objects[hard]
            objects["segmentation"] = kinds.Image(shape=(None, None, 1))
            features |= dict.fromkeys(LISTS, kinds.Sequence(label))
            dataset = dataset.with_masks()
        else:
            features["captions"] = kinds.Sequence({"text": np.str_, "id": np.int64})
        features["objects"] = kinds.Sequence(objects)

        def example(i, record):
            own, rows = dataset.read_objects(record), []
            for j, name in enumerate(own.names):
                box = (own.boxes[j] + np.array([1, 1, 0, 0]) * (layout == "voc"))[[1, 0, 3, 2]]
                shares = kinds.BBox(*np.minimum(box / (record.size * 2), 1))
                row = {"label": name, "bbox": shares, hard: own.difficult[j], "area": 9}
                if own.masks:
                    pixels = masks.to_pixels(masks.to_runs(own.masks[j], record.size))
                    Image.fromarray(pixels * np.uint8(255)).save(png := io.BytesIO(), "PNG")
                    row["segmentation"] = png.getvalue()
                rows.append({key: row[key] for key in objects})
            row = {"image": record.file, "image/filename": record.path.name, "objects": rows}
            row["image/id"] = int(record.id) if record.id.isdecimal() else i
            row["captions"] = [{"text": text, "id": 0} for text in record.captions]
            if lvis := dataset.federation:
                row |= zip(LISTS, (lvis.absent[i], lvis.partial[i]), strict=True)
            return {key: row[key] for key in features}

        class Sample(tfds.core.GeneratorBasedBuilder, skip_registration=True):
            name, VERSION = f"my_{layout}", tfds.core.Version("1.0.0")

            def _info(self):
                return tfds.core.DatasetInfo(builder=self, features=kinds.FeaturesDict(features))

            def _split_generators(self, _):
                return {"train": self._generate_examples()}

            def _generate_examples(self):
                return ((i, example(i, record)) for i, record in enumerate(dataset.records))

        offline = tfds.download.DownloadConfig(try_download_gcs=False)
        builder = Sample(data_dir=cache / "tfds", file_format="array_record")
        builder.download_and_prepare(download_config=offline)
        return f"tfds://my_{layout}/train"

    return prepare


@pytest.mark.parametrize("layout", ["voc", "coco"])
def test_training_from_tfds(layout, as_tfds, tiny, tiny_codet, cache):
    name, overrides = {
        "voc": ("dance_quickstart", tiny | {"data.train": "scenes://val/8"}),
        "coco": ("codet_quickstart", tiny_codet),
    }[layout]
    files = read_dataset(overrides["data.train"], cache)
    source = as_tfds(files, layout)
    assert_same_data(read_dataset(source, cache), files)
    ours, theirs = batches(name, overrides | {"data.train": source}), batches(name, overrides)
    assert ours[0] == theirs[0]
    assert_trees_close(ours[1], theirs[1], 0)
    for wrong in (f"{source}s", "tfds://other/train", f"tfds://my_{layout}"):
        with pytest.raises(UserError, match=f"cannot read {wrong}"):
            read_dataset(wrong, cache)


def test_lvis_from_tfds(as_tfds, real_data, cache):
    files = read_dataset(str(real_data / "lvis/lvis_val_with_images.json"), cache)
    files = dataclasses.replace(files, records=files.records[:6])
    found = read_dataset(as_tfds(files, "lvis"), cache)
    assert_same_data(found, files, 1e-9)
    assert found.federation.absent == files.federation.absent[:6]
    assert found.federation.images[name := found.classes[0]] == sum(
        name in r.tags for r in files.records
    )
    ours, theirs = (list(each.load_masks().values())[:6] for each in (found, files))
    for record, own, given in zip(files.records, ours, theirs, strict=True):
        assert own == [masks.to_runs(mask, record.size) for mask in given]
