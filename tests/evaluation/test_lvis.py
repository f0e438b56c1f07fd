import json

import numpy as np
import pytest

from ovwsod_jax.data import masks
from ovwsod_jax.data.records import Found
from ovwsod_jax.data.sources import read_dataset
from ovwsod_jax.evaluation import scoring

# What the `lvis` package, 0.5.3, gives for `guesses`.
THEIRS = {"AP": 46.44615075, "AP50": 81.53478233, "AP75": 44.79711780, "APs": 46.73778916}
THEIRS |= {"mask_AP": 28.07878254, "mask_AP50": 60.20313792, "mask_APs": 28.52992370}


@pytest.fixture(scope="module")
def dataset(real_data, tmp_path_factory):
    source = real_data / "lvis/lvis_val_with_images.json"
    return read_dataset(str(source), tmp_path_factory.mktemp("cache"))


def guesses(dataset):
    """Blurred and shifted truth, also under classes that are absent or were not looked for."""
    rng, read, classes = (
        np.random.RandomState(0),
        dataset.with_masks().read_objects,
        dataset.vocabulary,
    )
    for record, absent in zip(dataset.records, dataset.federation.absent, strict=True):
        own, rows = read(record), []
        for box, name, mask in 3 * list(zip(own.boxes, own.names, own.masks, strict=True)):
            shift = rng.normal(0, 0.1, 2) * (box[2:] - box[:2])
            label = classes.index(
                rng.choice([name, name, *absent[:1], rng.choice(dataset.classes)])
            )
            runs = masks.to_runs([part + shift for part in mask], record.size)
            rows.append((box + np.tile(shift, 2), rng.rand(), label, runs))
        boxes, scores, labels, runs = (
            zip(*sorted(rows, key=lambda row: -row[1]), strict=True) if rows else [()] * 4
        )
        yield Found(np.reshape(boxes, (-1, 4)), np.array(scores), np.array(labels, int), list(runs))


def score(dataset, found):
    return scoring.precision(dataset, found, dataset.vocabulary, "", False)


def test_the_recorded_scores(dataset):
    ours = score(dataset, list(guesses(dataset)))
    assert {name: ours[name] for name in THEIRS} == pytest.approx(THEIRS, abs=1e-6)
    nothing = Found(np.zeros((0, 4)), np.zeros(0), np.zeros(0, int), [])
    assert score(dataset, [nothing] * len(dataset.records))["mask_AP"] == 0


@pytest.mark.acceptance
@pytest.mark.parametrize(("kind", "prefix"), [("bbox", ""), ("segm", "mask_")])
def test_against_the_lvis_package(dataset, monkeypatch, kind, prefix):
    lvis = pytest.importorskip("lvis")
    monkeypatch.setattr(np, "float", float, raising=False)
    content, found, rows = json.loads(dataset.source.read_text()), list(guesses(dataset)), []
    images, categories = (
        sorted(row["id"] for row in content[name]) for name in ("images", "categories")
    )
    for image, each in zip(images, found, strict=True):
        for box, score_, label, runs in zip(*each, strict=True):
            shape = (
                {"bbox": [*box[:2], *box[2:] - box[:2]]}
                if kind == "bbox"
                else {"segmentation": runs}
            )
            rows.append(dict(image_id=image, category_id=categories[label], score=score_, **shape))
    truth = lvis.LVIS(str(dataset.source))
    evaluation, ours = (
        lvis.LVISEval(truth, lvis.LVISResults(truth, rows), kind),
        score(dataset, found),
    )
    evaluation.run()
    theirs = {prefix + k.replace("@", ""): 100 * v for k, v in evaluation.get_results().items()}
    assert len(theirs) == 13 and {name: ours[name] for name in theirs} == pytest.approx(
        theirs, abs=1e-9
    )
