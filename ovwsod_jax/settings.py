"""Configs: the fields that every method shares, and loading, overriding and checking them."""

import ast
import difflib
import functools
import importlib
import json
import math
import os
import runpy
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from ml_collections import ConfigDict

from ovwsod_jax.errors import UserError

_SHIPPED = Path(__file__).parent / "configs"
_INHERITED = ("seed", "precision", "data.eval", "data.cache", "data.threads")
_DATA_FIELDS = ("data.train", "data.eval", "data.captions", "data.cache")


def defaults() -> ConfigDict:
    """docs/configuration.md explains each field."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "ovwsod_jax"
    optimizer = dict(
        name="sgd",
        rate=0.002,
        momentum=0.9,
        epsilon=1e-8,
        weight_decay=5e-4,
        decay_biases=False,
        bias_rate_factor=2.0,
        clip_norm=1.0,
        clip_value=0.0,
        schedule="step",
        drops=(0.6,),
        warmup=0.01,
        warmup_factor=1 / 3,
    )
    train = dict(
        start_workdir="",
        steps=25_000,
        batch_size=8,
        accumulation=1,
        fsdp=False,
        log_every=20,
        checkpoint_every=1000,
    )
    scoring = dict(metric="voc07", corloc=True, rounded=True)
    return ConfigDict(
        dict(
            method="",
            seed=0,
            precision="auto",
            data=dict(train="", eval="", cache=str(cache), threads=0),
            model=dict(frozen=()),
            train=train,
            optimizer=optimizer,
            eval=scoring | dict(merge_above=0.0, pictures=16, report_images=80),
            check=dict(classes=20),
        )
    )


def load(spec: str, overrides: Mapping[str, str]) -> ConfigDict:
    """The config of a file or a shipped name, each with an optional ":variant".

    It may also be a work directory's config.json.
    """
    name, variant = spec, ""
    if ":" in Path(spec).name:
        name, _, variant = spec.rpartition(":")
    path = Path(name)
    if not path.is_file():
        shipped = {file.stem: file for file in sorted(_SHIPPED.glob("[!_]*.py"))}
        if path.stem not in shipped or path.parent.as_posix() not in (".", "configs"):
            raise UserError(f"no config {name}; those that ship are {', '.join(shipped)}")
        path = shipped[path.stem]
    if path.suffix == ".json":
        try:
            return restore(json.loads(path.read_bytes())["config"], overrides)
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} is not the config of a work directory: {error!r}") from error
    namespace = runpy.run_path(str(path))
    if "get_config" not in namespace:
        raise UserError(f"{name} does not define get_config()")
    config = namespace["get_config"]()
    if variant:
        variants = namespace.get("VARIANTS", {})
        require(variant in variants, f"{name} has no variant {variant}; it has {list(variants)}")
        config.lock().update_from_flattened_dict(variants[variant])
    return _finish(config, overrides)


def load_student(spec: str, overrides: Mapping[str, str], teacher: ConfigDict) -> ConfigDict:
    """As `load`, for a second stage. It takes its teacher's seed, cache and evaluation set."""
    require("data.train" not in overrides, "a second stage's data.train is the first one's boxes")
    student = load(spec, {name: str(_get(teacher, name)) for name in _INHERITED} | dict(overrides))
    require(
        "captions" in student.data and "captions" not in teacher.data,
        "--then needs a config that learns from boxes, after one that learns from tags",
    )
    require(
        student.data.captions or student.train.box_share == 1,
        "this second stage also learns from captions; pass them as --then.data.captions",
    )
    return student


def restore(stored: dict[str, Any], overrides: Mapping[str, str]) -> ConfigDict:
    """A stored config. Fields that were added since then take their method's defaults."""
    config = module_of(stored["method"], "settings").defaults()
    values = {k: tuple(v) if isinstance(v, list) else v for k, v in flatten(stored)}
    config.update_from_flattened_dict(values)
    return _finish(config, overrides)


def scale(config: ConfigDict, factor: int) -> None:
    """Makes the batch `factor` times as large, with as many images seen in all."""
    require(factor >= 1, "--scale must be at least 1")
    config.train.batch_size *= factor
    config.train.steps = max(round(config.train.steps / factor), 1)
    config.optimizer.rate *= factor if config.optimizer.name == "sgd" else math.sqrt(factor)
    module_of(config.method, "settings").scale(config, factor)


def module_of(method: str, name: str) -> ModuleType:
    """A method is a folder of the package with a `method` and a `settings` module."""
    known = [file.parent.name for file in Path(__file__).parent.glob("*/settings.py")]
    require(method in known, f"there is no method named {method!r}, only {', '.join(known)}")
    return importlib.import_module(f"ovwsod_jax.{method}.{name}")


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _finish(config: ConfigDict, overrides: Mapping[str, str]) -> ConfigDict:
    fields = dict(flatten(config.lock().to_dict()))
    for name, text in overrides.items():
        if name not in fields:
            (nearest,) = difflib.get_close_matches(name, fields, n=1, cutoff=0)
            raise UserError(f"the config has no field {name}; did you mean {nearest}?")
        fields[name] = _parse(name, text, fields[name])
    # Paths are stored whole, so that a work directory can be used from anywhere.
    for name, value in fields.items():
        is_path = name in _DATA_FIELDS or name.endswith(("file", "folder", "workdir"))
        if name.endswith("weights"):
            is_path = Path(value).expanduser().exists()
        if is_path and value and "://" not in value:
            fields[name] = os.path.abspath(os.path.expanduser(value))
    config.update_from_flattened_dict(fields)
    _check(config)
    return config


def _parse(name: str, text: str, old: Any) -> Any:
    """Reads `text` as the type of the field's present value."""
    if isinstance(old, str):
        return text
    if isinstance(old, bool):
        truth = {"true": True, "1": True, "false": False, "0": False}.get(text.lower())
        require(truth is not None, f"{name} must be true or false, not {text!r}")
        return truth
    if isinstance(old, tuple):
        parts = [part.strip(" '\"") for part in text.strip("()[] ").split(",") if part.strip()]
        return tuple(_parse(name, part, old[0] if old else "") for part in parts)
    try:
        value = ast.literal_eval(text)
        if math.isfinite(value) and type(old)(value) == value:
            return type(old)(value)
    except ValueError, SyntaxError, TypeError:
        pass
    kind = "a whole number" if isinstance(old, int) else "a number"
    raise UserError(f"{name} must be {kind}, not {text!r}")


def _check(config: ConfigDict) -> None:
    one_of(config, "precision", "auto", "float32", "bfloat16")
    one_of(config, "optimizer.name", "sgd", "adamw")
    one_of(config, "optimizer.schedule", "step", "cosine")
    one_of(config, "eval.metric", "voc07", "voc12")
    within(config, 1, None, "train.steps train.batch_size train.log_every train.checkpoint_every")
    within(config, 1, None, "check.classes train.accumulation")
    within(config, 0, None, "data.threads eval.pictures eval.report_images optimizer.clip_norm")
    within(config, 0, None, "optimizer.rate optimizer.clip_value")
    within(config, 0, 1, "optimizer.warmup optimizer.drops optimizer.momentum")
    within(config, 0, 0.99, "eval.merge_above")
    within(config, 0, 2**31 - 1, "seed")
    require(config.data.cache, "data.cache needs a folder")


def require(condition: Any, message: str) -> None:
    if not condition:
        raise UserError(message)


def one_of(config: ConfigDict, name: str, *choices: str) -> None:
    value = _get(config, name)
    require(value in choices, f"{name} must be one of {', '.join(choices)}, not {value!r}")


def within(config: ConfigDict, low: float, high: float | None, names: str) -> None:
    """Checks the range of each of the space-separated fields, or of each of their values."""
    for name in names.split():
        values = _get(config, name)
        for value in values if isinstance(values, tuple) else [values]:
            limits = f"at least {low}" if high is None else f"from {low} to {high}"
            inside = low <= value and (high is None or value <= high)
            require(inside, f"{name} must be {limits}, not {value}")


def _get(config: ConfigDict, name: str) -> Any:
    return functools.reduce(lambda node, part: node[part], name.split("."), config)
