import shutil

import numpy as np
import pytest
from flax import serialization, traverse_util
from safetensors.numpy import load_file

from ovwsod_jax.data.embeddings import EmbeddingStore
from ovwsod_jax.errors import UserError
from ovwsod_jax.nets.text import TextEncoder


def test_a_long_text_keeps_its_end_marker_and_markers_stay_text(tiny_clip):
    tokens = TextEncoder(str(tiny_clip)).tokenize(["word " * 100, "a <|endoftext|> b"])
    assert tokens.shape == (2, 40) and tokens[0].argmax() == 39
    assert tokens[1].argmax() > 10


def test_an_embedding_does_not_depend_on_its_neighbours(tiny_clip, tmp_path):
    encoder = TextEncoder(str(tiny_clip))
    alone, together = encoder(["a cat"]), encoder(["a cat", "a much longer text than that one"])
    np.testing.assert_allclose(together[0], alone[0], atol=1e-5)
    assert np.abs(together[1] - alone[0]).max() > 0.01
    EmbeddingStore([tmp_path], str(tiny_clip)).table(["a cat"])
    again = EmbeddingStore([tmp_path], str(tiny_clip))
    again._compute = None
    np.testing.assert_allclose(again.table(["a cat"]), alone / np.linalg.norm(alone), atol=1e-3)


def test_flax_weights_and_missing_files(tiny_clip, tmp_path):
    folder, flat = shutil.copytree(tiny_clip, tmp_path / "flax"), {}
    for name, value in load_file(folder / "model.safetensors").items():
        layer, _, part = name.rpartition(".")
        if part == "weight":
            part = "scale" if value.ndim == 1 else "embedding" if "embedding" in layer else "kernel"
        flat[f"{layer}.{part}"] = value.T if part == "kernel" else value
    (folder / "model.safetensors").unlink()
    tree = traverse_util.unflatten_dict(flat, ".")
    (folder / "flax_model.msgpack").write_bytes(serialization.msgpack_serialize(tree))
    np.testing.assert_array_equal(*(TextEncoder(str(f))(["a cat"]) for f in (folder, tiny_clip)))
    (folder / "config.json").unlink()
    with pytest.raises(UserError, match="cannot read the config and tokenizer"):
        TextEncoder(str(folder))
