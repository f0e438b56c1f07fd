"""Object detectors from photographs that carry only tags or captions."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ovwsod_jax.detector import Detector
    from ovwsod_jax.errors import UserError
    from ovwsod_jax.serving.results import Result

__all__ = ["Detector", "Result", "UserError"]


def __getattr__(name: str) -> Any:
    """They are imported on first use, so that the command line starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.detector"), name)
