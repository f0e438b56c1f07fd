"""Turns the reference files into the inputs of the code that training uses."""

import re

import numpy as np
from flax import traverse_util

from ovwsod_jax.dance.examples import make_supervision
from ovwsod_jax.data.proposals import Proposals


def our_path(name):
    """The path of one of the authors' layers in our parameters."""
    name = name.removeprefix("roi_heads.")
    for theirs, ours in {
        r"backbone\.(vgg\d)\.0\.(conv\d)": r"backbone/\1_\2",
        r"box_head\.(fc\d)": r"box_head/\1",
        r"box_predictor(_0)?\.cls_score": "heads/classes0",
        r"box_predictor(_0)?\.(wgt|det)_score": "heads/regions",
        r"box_refinery_(\d)\.cls_score": r"heads/classes\1",
        r"box_refinery_(\d)\.bbox_pred": r"heads/deltas\1",
    }.items():
        if found := re.fullmatch(theirs, name):
            return found.expand(ours)
    raise KeyError(name)


def their_tensor(params, name):
    layer, _, part = name.rpartition(".")
    value = traverse_util.flatten_dict(params, sep="/")[
        f"{our_path(layer)}/{'kernel' if part == 'weight' else part}"
    ]
    if name.endswith("fc1.weight"):
        value = value.reshape(49, -1, value.shape[1]).transpose(1, 0, 2).reshape(value.shape)
    return np.asarray(value).T


def per_image(inputs, array):
    return np.split(array, np.cumsum(inputs["num_proposals"])[:-1])


def supervision(inputs, image, slots, spare_clusters, clustered=True):
    boxes, own = per_image(inputs, inputs["boxes"])[image], inputs["cluster_image"] == image
    own &= clustered
    members = inputs["cluster_mask"][own, : len(boxes)]
    proposals = Proposals(boxes, np.ones(len(boxes)), inputs["cluster_class"][own], members)
    needed = np.bincount(inputs["cluster_image"]).max() + inputs["image_labels"].sum(axis=1).max()
    tags = inputs["image_labels"][image].astype(bool)
    return make_supervision(proposals, tags, slots, needed + spare_clusters)


def assert_same_detections(found, boxes, scores, classes, tolerance):
    """The same set: detections of nearly equal score may swap places."""
    assert len(found.scores) == len(scores)
    same = (
        (found.labels[:, None] == classes)
        & (np.abs(found.boxes[:, None] - boxes).max(axis=2) <= 1e-3)
        & (np.abs(found.scores[:, None] - scores) <= tolerance * scores.max())
    )
    assert same.any(axis=0).all() and same.any(axis=1).all()
    assert (np.diff(found.scores) <= 0).all()
