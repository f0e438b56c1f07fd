"""The text towers of CLIP, OWL-ViT and SigLIP, with their tokenizers."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ovwsod_jax.errors import UserError
from ovwsod_jax.nets import layouts, transformer
from ovwsod_jax.nets.layouts import Rule
from ovwsod_jax.nets.weights import Params, Tensors
from ovwsod_jax.ops.compiling import jit

_CAUSAL = {"clip_text_model": True, "owlvit_text_model": True, "siglip_text_model": False}
_LAYERS = {
    "norm1": "layer_norm1",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "out": "self_attn.out_proj",
    "norm2": "layer_norm2",
    "fc1": "mlp.fc1",
    "fc2": "mlp.fc2",
}


class Tower(nn.Module):
    """The embedding of one padded text.

    Attributes:
      settings: transformers' config of the tower.
      causal: As CLIP, which reads the end marker's state. SigLIP reads the last position's.
    """

    settings: Any
    causal: bool
    features: int

    @nn.compact
    def __call__(self, tokens: Int[Array, " T"]) -> Float[Array, " D"]:
        settings, place = self.settings, jnp.arange(len(tokens))
        width, epsilon = settings.hidden_size, settings.layer_norm_eps
        x = nn.Embed(settings.vocab_size, width, name="tokens")(tokens)
        x += nn.Embed(settings.max_position_embeddings, width, name="positions")(place)
        blocks = transformer.repeated(transformer.Block, settings.num_hidden_layers)(
            settings.num_attention_heads,
            settings.intermediate_size,
            settings.hidden_act,
            epsilon,
            name="blocks",
        )
        x, _ = blocks(x, (place <= place[:, None]) | (not self.causal), None)
        # The end marker has the highest token id.
        x = nn.LayerNorm(epsilon, name="norm")(x[tokens.argmax() if self.causal else -1])
        return nn.Dense(self.features, use_bias=not self.causal, name="projection")(x)


class TextEncoder:
    """Texts to embeddings, not normalised. A text that is too long loses its last words."""

    def __init__(self, source: str) -> None:
        tensors = Tensors(source, "text tower")
        settings, self._tokenizer = _settings_and_tokenizer(source)
        if settings.model_type not in _CAUSAL or settings.hidden_act not in transformer.ACTIVATIONS:
            raise UserError(f"{source} is not a CLIP, OWL-ViT or SigLIP model")
        self._causal, self._length = _CAUSAL[settings.model_type], settings.max_position_embeddings
        self._params = jax.device_put(_load(tensors, settings.num_hidden_layers, self._causal))
        tower = Tower(settings, self._causal, self._params["projection"]["kernel"].shape[1])
        self._encode = jit(jax.vmap(lambda p, x: tower.apply({"params": p}, x), (None, 0)))

    def __call__(self, texts: Sequence[str]) -> Float[np.ndarray, "N D"]:
        tokens = self.tokenize(texts)
        if self._causal:  # Nothing after the end marker counts, so most padding can go.
            tokens = tokens[:, : (tokens.argmax(axis=1).max() // 16 + 1) * 16]
        padded = np.pad(tokens, ((0, -len(tokens) % 16), (0, 0)))
        with jax.default_matmul_precision("highest"):
            return np.asarray(self._encode(self._params, padded))[: len(tokens)]

    def tokenize(self, texts: Sequence[str]) -> Int[np.ndarray, "N T"]:
        options = dict(padding="max_length", truncation=True, max_length=self._length)
        return np.array(self._tokenizer(list(texts), **options)["input_ids"], np.int32)


def _settings_and_tokenizer(source: str) -> tuple[Any, Any]:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # It would ask for PyTorch.
    from transformers import AutoConfig, AutoTokenizer

    folder = str(Path(source).parent) if Path(source).is_file() else source
    try:
        settings = AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config()
        # A marker that a user's text spells out is then ordinary text.
        load = functools.partial(AutoTokenizer.from_pretrained, split_special_tokens=True)
        return settings, load(folder, trust_remote_code=False)
    except Exception as error:  # transformers and the hub client raise many unrelated types.
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"cannot read the config and tokenizer of {source}: {cause}") from error


def _load(tensors: Tensors, depth: int, causal: bool) -> Params:
    model = "owlvit." if "owlvit.text_projection.weight" in tensors.names else ""
    tower = f"{model}text_model"

    def embedding(name: str) -> Rule:
        return Rule([f"{tower}.embeddings.{name}_embedding.weight"])

    prefixes = (f"{tower}.encoder.layers.{i}" for i in range(depth))
    projection = f"{model}text_projection" if causal else f"{tower}.head"
    layout = {
        "tokens/embedding": embedding("token"),
        "positions/embedding": embedding("position"),
        **layouts.stacked([layouts.block("blocks", prefix, _LAYERS) for prefix in prefixes]),
        **layouts.norm("norm", f"{tower}.final_layer_norm"),
        **layouts.layer("projection", projection, bias=not causal),
    }
    return layouts.read(tensors, layout)
