import pickle
from dataclasses import replace

import jax
import numpy as np
import pytest
from PIL import Image

from ovwsod_jax import settings
from ovwsod_jax.dance import prepare
from ovwsod_jax.dance.batches import TrainingBatches
from ovwsod_jax.dance.heatmaps import CELL, Learner, Recipe
from ovwsod_jax.dance.hgps import Hgps
from ovwsod_jax.dance.probes import Trainer
from ovwsod_jax.dance.splitting import Splitter
from ovwsod_jax.data.cache import Store
from ovwsod_jax.data.records import Dataset, Record
from ovwsod_jax.engine.start import shapes_of
from ovwsod_jax.errors import UserError
from tests.support import assert_trees_close, write_image


def test_heatmaps_find_planted_objects_from_tags(tmp_path):
    rng = np.random.default_rng(0)
    looks, records, grids, masks = 2 * rng.normal(size=(3, 128)), [], [], []
    for i in range(24):
        labels, (y, x) = np.full((8, 9), 2), rng.integers(5, size=2)
        labels[y : y + 3, x : x + 4] = i % 2
        Image.fromarray(np.uint8(100 * labels).repeat(14, 0).repeat(14, 1)).save(
            tmp_path / f"{i}.png"
        )
        records.append(
            Record(str(i), str(tmp_path / f"{i}.png"), (112, 126), str(i), ("ab"[i % 2],))
        )
        grids.append({"map": (looks[labels] + rng.normal(0, 0.5, (8, 9, 128))).astype("f2")})
        masks.append(labels < 2)
    features = Store([tmp_path], "features", {}).fill(records, lambda _: grids)
    recipe = Recipe(**settings.load("dance_small", {}).heatmaps.recipe.to_dict())
    learner = Learner(recipe, Trainer(features, records, ("a", "b"), 100))
    for i, entry in enumerate(learner.heatmaps(records)):
        assert entry["classes"].tolist() == [i % 2]
        np.testing.assert_array_equal(
            entry["maps"][0] > 0.5, masks[i].repeat(CELL, 0).repeat(CELL, 1)
        )


def test_votes_split_a_pair_that_touches_and_join_an_object_in_two_pieces(tmp_path):
    rng = np.random.default_rng(0)
    parts, records, grids, heats = 2 * rng.normal(size=(5, 6, 32)), [], [], []
    for i, lefts in enumerate([(1, 7), (4,), *rng.integers(9, size=(18, 1))]):
        grid, heat = rng.normal(0, 0.3, (7, 14, 32)), np.zeros((7, 14), "f2")
        for left in lefts:
            grid[1:6, left : left + 6] += parts
            heat[1:6, left : left + 6] = 1
        heat[:, 6] *= i != 1
        records.append(Record(str(i), str(i), (70, 140), str(i), ("a",)))
        grids.append({"map": grid.astype("f2")})
        heats.append(
            {"classes": np.zeros(1, int), "maps": heat.repeat(CELL, 0).repeat(CELL, 1)[None]}
        )
    features = Store([tmp_path], "features", {}).fill(records, lambda _: grids)
    heatmaps = Store([tmp_path], "heatmaps", {}).fill(records, lambda _: heats)

    def outlines(rounds):
        split = Splitter(Trainer(features, records, ("a",), 150), heatmaps, Hgps(), rounds)
        return [sorted(own[0][0].tolist() for _, own in split(record)) for record in records[:2]]

    assert outlines(0) == [[[10, 10, 130, 60]], [[40, 10, 60, 60], [70, 10, 100, 60]]]
    assert outlines(1) == [[[10, 10, 70, 60], [70, 10, 130, 60]], [[40, 10, 100, 60]]]


@pytest.fixture
def dataset(tmp_path):
    sizes = [(30, 40), (30, 50), (44, 30), (36, 40)]
    paths = [write_image(tmp_path / f"{i}.png", size, i) for i, size in enumerate(sizes)]
    return Dataset(
        tmp_path,
        tuple(replace(Record.of(p.stem, p), tags=("ab"[i % 2],)) for i, p in enumerate(paths)),
    )


def from_files(dataset, folder, label=lambda i: i % 2, corner=5, **extra):
    """Prepares from files in the authors' layouts: one square of heat, and three proposals."""
    ids, boxes = [r.id for r in dataset.records], [[4, 4, 16, 16], [0, 0, 30, 30], [9, 9, 20, 20]]
    heat = [np.zeros(record.size, np.float32) for record in dataset.records]
    for each in heat:
        each[corner:15, corner:15] = 1
    files = {
        "proposals.train_file": {"boxes": [boxes] * 4, "objectness_logits": [[3, 2, 1]] * 4}
        | extra,
        "heatmaps.file": {"cams": [{label(i): each} for i, each in enumerate(heat)]},
    }
    overrides = {"data.cache": str(folder), "train.short_sides": "32,48", "train.batch_size": "4"}
    for name, content in files.items():
        (folder / f"{name}.pkl").write_bytes(pickle.dumps({"ids": ids} | content))
        overrides[name] = str(folder / f"{name}.pkl")
    config = settings.load("dance_voc07", overrides)
    return config, prepare.for_training(config, dataset, dataset.classes)


def members(prepared):
    proposals = prepared.proposals(prepared.records[1])
    assert proposals.cluster_classes.tolist() == [1]
    return proposals.boxes[proposals.cluster_members[0]].tolist()


def test_the_authors_files_and_no_stale_entry(dataset, tmp_path):
    assert members(from_files(dataset, tmp_path)[1]) == [[4, 4, 16, 16], [5, 5, 15, 15]]
    assert members(from_files(dataset, tmp_path, corner=2)[1]) == [[2, 2, 15, 15]]
    clusters = [[{"category_id": i % 2, "proposal_ids": [2]}] for i in range(4)]
    assert members(from_files(dataset, tmp_path, clusters=clusters)[1]) == [[9, 9, 20, 20]]
    with pytest.raises(UserError, match=r"gives 0 class 7, but its tags are classes \[0\]"):
        from_files(dataset, tmp_path, label=lambda _: 7)


def test_batches_depend_on_the_step_alone_and_hosts_read_slices(dataset, tmp_path):
    config, prepared = from_files(dataset, tmp_path)
    batches, again = (TrainingBatches(config, prepared, dataset.classes) for _ in range(2))
    for step in (0, 1, 2, 24_999):
        whole = batches(step)
        slices = [again(step, host, 4) for host in range(4)]
        assert_trees_close(jax.tree.map(lambda *x: np.concatenate(x) * 1, *slices), whole, 0)
        assert shapes_of(whole) in batches.shapes(shapes_of(batches(0)))
        assert len(set(whole.view.size.min(axis=1))) == 1
        blocks = whole.view.size.reshape(2, 2, 2).max(axis=1)
        np.testing.assert_array_equal(whole.view.extent, np.repeat(blocks, 2, axis=0))


def test_a_changed_tag_relearns_every_heatmap(dataset, tiny, tmp_path):
    config = settings.load("dance_quickstart", tiny | {"data.cache": str(tmp_path)})
    first, *rest = dataset.records
    for tags in ("a", "a", "b"):
        changed = Dataset(tmp_path, (replace(Record.of("0", first.path), tags=tuple(tags)), *rest))
        prepare.for_training(config, changed, dataset.classes)
    kinds = ("proposals", "features", "heatmaps", "clusters")
    assert [len(list((tmp_path / kind).rglob("*.array_record"))) for kind in kinds] == [1, 1, 2, 2]


def test_one_tag_on_every_image_is_refused(dataset, tiny):
    same = Dataset(dataset.source, dataset.records[::2])
    with pytest.raises(UserError, match=r"every image .* is tagged a"):
        prepare.for_training(settings.load("dance_quickstart", tiny), same, same.classes)
