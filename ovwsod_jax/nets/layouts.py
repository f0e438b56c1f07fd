"""Layouts: which of a PyTorch file's tensors make each of our parameters, and how."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from flax import traverse_util

from ovwsod_jax.errors import UserError
from ovwsod_jax.nets.weights import CONSTANTS, Params, Tensors, kernel_from_torch

_EPSILON = 1e-5
_NAMED = 8
# Tables that a model computes from its own sizes, and counters.
_DERIVED = r"relative_position_index|attn_mask|freqs_\w+|num_batches_tracked|pixel_(mean|std)"


class Rule(NamedTuple):
    names: Sequence[str]
    convert: Callable[..., np.ndarray] = np.asarray


# By the path of a parameter, such as "backbone/stem/kernel".
Layout = dict[str, Rule]


def layer(
    ours: str, theirs: str, convert: Callable = kernel_from_torch, bias: bool = True
) -> Layout:
    """A linear layer or a convolution."""
    kernel = {f"{ours}/kernel": Rule([f"{theirs}.weight"], convert)}
    return kernel | {f"{ours}/bias": Rule([f"{theirs}.bias"])} if bias else kernel


def pointwise(ours: str, theirs: str, bias: bool = True) -> Layout:
    """A 1x1 convolution as a dense layer."""
    return layer(ours, theirs, lambda weight: weight.squeeze((2, 3)).T, bias)


def upsampling(ours: str, theirs: str) -> Layout:
    """A 2x2 transposed convolution."""
    return layer(ours, theirs, lambda weight: weight.transpose(0, 2, 3, 1))


def box_head(ours: str, first: str, second: str) -> Layout:
    """Two layers, of which theirs reads 7x7 bins by channel, and ours by row and column."""

    def by_bin(weight: np.ndarray) -> np.ndarray:
        return weight.reshape(len(weight), -1, 49).T.reshape(-1, len(weight))

    return layer(f"{ours}/fc1", first, by_bin) | layer(f"{ours}/fc2", second)


def norm(ours: str, theirs: str) -> Layout:
    return {f"{ours}/scale": Rule([f"{theirs}.weight"]), f"{ours}/bias": Rule([f"{theirs}.bias"])}


def block(ours: str, theirs: str, names: Mapping[str, str]) -> Layout:
    """Layers and norms, from our name for each to theirs."""
    rules: Layout = {}
    for name, their in names.items():
        rules |= (norm if "norm" in name else layer)(f"{ours}/{name}", f"{theirs}.{their}")
    return rules


def batch_norm(name: str) -> list[str]:
    return [f"{name}.{part}" for part in ("weight", "bias", "running_mean", "running_var")]


def frozen_conv(ours: str, kernel: str, norm: Sequence[str]) -> Layout:
    """`norm` names a scale and a bias, then a mean and a variance unless they are folded in."""

    def fold(*parts: np.ndarray) -> np.ndarray:
        scale, bias, *moments = np.stack(parts)
        mean, variance = moments or (0, 1)
        scale = scale / np.sqrt(np.float32(variance + _EPSILON))
        return np.stack([scale, bias - mean * scale])

    return {
        f"{ours}/kernel": Rule([kernel], kernel_from_torch),
        f"{CONSTANTS}/{ours}/scale": Rule(norm, lambda *parts: fold(*parts)[0]),
        f"{CONSTANTS}/{ours}/bias": Rule(norm, lambda *parts: fold(*parts)[1]),
    }


def stacked(blocks: Sequence[Layout]) -> Layout:
    """Blocks with the same paths and one tensor for each, along a new first axis."""

    def stack(convert: Callable) -> Callable[..., np.ndarray]:
        return lambda *each: np.stack([convert(tensor) for tensor in each])

    return {
        path: Rule([block[path].names[0] for block in blocks], stack(rule.convert))
        for path, rule in blocks[0].items()
    }


def count(tensors: Tensors, prefix: str) -> int:
    """How many blocks there should be, by the highest number that follows `prefix`."""
    found = (re.match(rf"{re.escape(prefix)}(\d{{1,3}})\.", name) for name in tensors.names)
    return max((int(each[1]) for each in found if each), default=0) + 1


def read(tensors: Tensors, layout: Layout, ignored: str = ".*") -> Params:
    """The parameters. A tensor that is not used must match the pattern `ignored`."""
    needed = dict.fromkeys(name for rule in layout.values() for name in rule.names)
    spare = re.compile(rf"{ignored}|(.*\.)?({_DERIVED})")
    problems = {
        "it has no tensor": [name for name in needed if name not in tensors.names],
        "the model has no place for": sorted(
            name for name in tensors.names if name not in needed and not spare.fullmatch(name)
        ),
    }
    if found := [f"{text} {_listed(names)}" for text, names in problems.items() if names]:
        raise UserError(f"{tensors.problem}: {'; '.join(found)}")
    flat, misshapen = {}, []
    for path, (names, convert) in layout.items():
        try:
            flat[path] = convert(*(tensors[name] for name in names))
        except ValueError, IndexError, TypeError:
            misshapen.append(names)
    _refuse_shapes(tensors, misshapen)
    return traverse_util.unflatten_dict(flat, "/")


def check_shapes(tensors: Tensors, layout: Layout, params: Params, wanted: Params) -> None:
    """`params` were read by `layout`, and `wanted` has the shapes that the model takes."""
    have, want = (traverse_util.flatten_dict(tree, sep="/") for tree in (params, wanted))
    wrong = [path for path in layout if have[path].shape != want[path].shape]
    _refuse_shapes(tensors, [layout[path].names for path in wrong])


def _refuse_shapes(tensors: Tensors, groups: Iterable[Sequence[str]]) -> None:
    shapes: dict[str, tuple[int, ...]] = {}
    for names in groups:
        own = {name: tensors[name].shape for name in names}
        usual = max(own.values(), key=list(own.values()).count)
        shapes |= {name: shape for name, shape in own.items() if shape != usual} or own
    if shapes:
        listed = _listed([f"{name} {list(shape)}" for name, shape in shapes.items()])
        raise UserError(f"{tensors.problem}: these have the wrong shape: {listed}")


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMED]) + f" and {len(names) - _NAMED} more" * (len(names) > _NAMED)
