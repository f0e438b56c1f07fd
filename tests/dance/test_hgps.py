import numpy as np
import pytest

from ovwsod_jax.dance.hgps import Hgps
from ovwsod_jax.data.proposals import Proposals
from tests.support import under


@pytest.mark.reference
def test_matches_the_authors(reference):
    values = reference("dance/hgps")
    assert len(values["cases"])
    for name in values["cases"]:
        case = under(values, f"{name}/")
        heatmaps = zip(case["classes"], case["heatmaps"], strict=True)
        found = Hgps()(Proposals.plain(case["boxes"], case["objectness"]), heatmaps)
        fields = ("out_boxes", "out_objectness", "cluster_class", "cluster_mask")
        for actual, field in zip(found, fields, strict=True):
            np.testing.assert_array_equal(actual, case[field], err_msg=f"{name}/{field}")


@pytest.mark.parametrize("hgps", [Hgps(min_share=0.1), Hgps(min_pixels=81)])
def test_specks_are_dropped(hgps):
    heat = np.zeros((60, 80))
    heat[5:45, 5:45] = heat[50:58, 60:70] = 1
    proposals = Proposals.plain(np.array([[0, 0, 80, 60]]), np.ones(1))
    assert len(Hgps()(proposals, [(3, heat)]).cluster_classes) == 2
    found = hgps(proposals, [(3, heat)])
    assert found.boxes[found.cluster_members[0]].tolist() == [[5, 5, 45, 45]]
    assert found.cluster_classes.tolist() == [3]


def test_a_box_that_is_there_twice_joins_once():
    heat = np.zeros((20, 20))
    heat[2:12, 2:12] = 0.5
    found = Hgps()(Proposals.plain(np.array([[2, 2, 12, 12]] * 2), np.ones(2)), [(0, heat)])
    assert found.cluster_members.tolist() == [[True, False]]
