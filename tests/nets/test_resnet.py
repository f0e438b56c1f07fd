import pickle
import re

import jax
import numpy as np
import pytest

from ovwsod_jax.errors import UserError
from ovwsod_jax.nets import backbones


def test_msra_weights_as_caffe2_names_them(reference, tmp_path):
    blobs, endings = {}, {"weight": "w", "norm.weight": "bn_s", "norm.bias": "bn_b"}
    for name, value in reference("codet/tiny_ovcoco").items():
        found = re.fullmatch(r"state/\w+\.(stem|res\d\.\d)\.(\w+)\.(.*)", name)
        if found and found[3] in endings:
            block, layer, part = found.groups()
            branch = {"shortcut": "1", "conv1": "2a", "conv2": "2b", "conv3": "2c"}[layer]
            start = f"{block.replace('.', '_')}_branch{branch}"
            if block == "stem":
                start = "conv1" if part == "weight" else "res_conv1"
            blobs[f"{start}_{endings[part]}"] = value
    (tmp_path / "R-50.pkl").write_bytes(pickle.dumps(blobs, 2))
    params = backbones.load("resnet50", str(tmp_path / "R-50.pkl"))
    assert backbones.build("resnet50", params["backbone"]).msra
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == sum(x.size for x in blobs.values())
    norm = params["constants"]["region_head"]["res5"]["2_conv2"]
    np.testing.assert_allclose(norm["scale"], blobs["res5_2_branch2b_bn_s"], rtol=1e-5)

    del blobs["res4_5_branch2c_w"]
    (tmp_path / "cut.pkl").write_bytes(pickle.dumps(blobs))
    with pytest.raises(UserError, match="it has no tensor res4_5_branch2c_w"):
        backbones.load("resnet50", str(tmp_path / "cut.pkl"))
