"""HAAT super-resolution, as a library and as a BasicSR plugin.

Importing this package loads neither torch nor BasicSR: the names below load on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from . import plugin

if TYPE_CHECKING:
    from .checkpoint import load
    from .haat_arch import HAAT
    from .inference.arrays import upscale

__all__ = ["HAAT", "load", "upscale"]
__version__ = "0.1.0"

_HOMES = {"HAAT": ".haat_arch", "load": ".checkpoint", "upscale": ".inference.arrays"}

plugin.install()


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name], __name__), name)
    if name in ("kernels", "spandrel"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
