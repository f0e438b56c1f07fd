import pytest


@pytest.fixture(scope="session")
def recipes(tiny, tiny_codet):
    """Each method's config and overrides. No pod shares seven evaluation images evenly."""
    return {
        "dance": (
            "dance_quickstart",
            tiny | {"data.eval": "scenes://test/7", "train.batch_size": 8},
        ),
        "codet": ("codet_quickstart", tiny_codet | {"data.eval": "scenes://coco_test/7"}),
    }
