import numpy as np
import pytest

from ovwsod_jax.dance.examples import make_supervision, sample_proposals, scale_proposals
from ovwsod_jax.data.images import scaled_size
from ovwsod_jax.data.proposals import Proposals
from tests.support import under


@pytest.mark.reference
@pytest.mark.parametrize("name", ["plain", "flipped", "topk", "shrunk"])
def test_loader_matches_the_authors(reference, name):
    values = reference("dance/loader")
    case, size = under(values, f"{name}/"), tuple(values["image_size"].tolist())
    given = Proposals(
        *(values[k] for k in ("boxes", "objectness", "cluster_class", "cluster_mask"))
    )
    new_size = scaled_size(size, int(case["short_side"]), 4000)
    found = scale_proposals(given, size, new_size, bool(case["flip"]), int(case["topk"]))

    assert new_size == tuple(case["out_size"])
    np.testing.assert_array_equal(found.boxes, case["out_boxes"])
    np.testing.assert_array_equal(found.objectness, case["out_objectness"])
    alive = case["out_cluster_mask"].any(axis=1)  # The authors keep an emptied cluster, and crash.
    np.testing.assert_array_equal(found.cluster_classes, case["out_cluster_class"][alive])
    np.testing.assert_array_equal(found.cluster_members, case["out_cluster_mask"][alive])


def clustered(classes, members):
    boxes = np.arange(members.shape[1])[:, None] + np.array([0, 0, 5, 5])
    return Proposals(boxes, np.ones(len(boxes)), np.array(classes), members)


def test_sampling_keeps_every_cluster_and_leaves_room_for_the_rest():
    members = np.zeros((3, 500), bool)
    members[0, :300], members[1, 400], members[2, 498:] = True, True, True
    for seed in range(5):
        found = sample_proposals(clustered([0, 1, 2], members), 40, np.random.default_rng(seed))
        assert len(np.unique(found.boxes, axis=0)) == 40
        assert found.cluster_members.sum(axis=1)[1:].tolist() == [1, 2]
        assert not found.cluster_members.any(axis=0).all()


def test_classes_take_turns_at_too_few_slots():
    tags = np.array([True, False, True, True])
    given = make_supervision(clustered([2, 0, 0, 1, 0, 2], np.eye(6, dtype=bool)), tags, 8, 4)
    assert given.classes.tolist() == [0, 0, 2, 3]
    assert [np.flatnonzero(row).tolist() for row in given.members] == [[1], [2], [0], [*range(6)]]
    assert given.stand_in.tolist() == [False, False, False, True]
    assert given.dropped == 2
